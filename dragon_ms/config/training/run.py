"""`context`, `runner_config` and `training`: the device, and the length and shape of a run."""

import math
import re
from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field, field_validator, model_validator

from dragon_ms.config import dialects
from dragon_ms.config.loader.section import BadKey, Count, Natural, OptionalCount, Section, Switched
from dragon_ms.config.model.core import SequenceKernel
from dragon_ms.config.registry import Chosen
from dragon_ms.config.training.methods import ContinualBackpropSettings, GdpoSettings
from dragon_ms.config.training.rate_scales import ModuleScale
from dragon_ms.config.training.transfer import InitTransfer

LaunchMode = Literal["fresh", "resume_exact_run", "resume_latest_checkpoint_if_present", "init_from_checkpoint"]
DeviceTarget = Annotated[Literal["CPU", "GPU", "Ascend"], dialects.DEVICES]


class JitConfig(Section, dialect=dialects.JIT_CONFIG):
    """MindSpore's graph compiler."""

    jit_level: Literal["O0", "O1", "O2"] = "O0"
    """How hard it optimises."""


class AscendConfig(Section, dialect=dialects.ASCEND_CONFIG):
    """MindSpore's options for Ascend. They stay at their defaults, under which every operator keeps its type."""


class ContextSettings(Section, dialect=dialects.CONTEXT):
    """The device and MindSpore's context."""

    device_target: DeviceTarget = "CPU"
    """The kind of device. A missing device is an error, never a reason to use another."""
    device_id: Natural = 0
    """The device of a job with one process."""
    mode: Literal[0, 1] = 0
    """0 compiles graphs; 1 runs operator by operator, for debugging."""
    max_device_memory: str = "58GB"
    """The most that a rank may use of a device. Unset, or on a device with less free, a run takes what is free, and
    `dragon plan` assumes the default."""
    memory_optimize_level: Literal["O0", "O1"] = "O0"
    """O1 trades speed for device memory."""
    jit_config: JitConfig = Field(default_factory=JitConfig)
    """The graph compiler."""
    ascend_config: AscendConfig = Field(default_factory=AscendConfig, exclude=True)
    """MindSpore's options for Ascend."""

    @property
    def max_device_bytes(self) -> int:
        return int(float(self.max_device_memory.removesuffix("GB")) * 2**30)

    @field_validator("max_device_memory")
    @classmethod
    def _check_memory(cls, memory: str) -> str:
        if not (size := re.fullmatch(r"(\d{1,6}(\.\d+)?) *G(i?B)?", memory.strip(), re.IGNORECASE)):
            raise ValueError(f"must be written like 58GB, but is {memory!r}")
        return f"{size[1]}GB"


class RunnerConfig(Section, dialect=dialects.RUNNER_CONFIG):
    """The batch and the length of the run. A step is one optimizer update."""

    batch_size: Count = 1
    """Rows that one replica reads in one micro-batch."""
    gradient_accumulation_steps: Count = 1
    """Micro-batches in a step without a pipeline."""
    max_steps: OptionalCount = None
    """Ends the run, whatever `epochs` says. It may be raised on resume."""
    epochs: Count = 1
    """Passes over the training data, for a run without `max_steps`."""
    sink_mode: bool = False
    """Feeds batches through the device's queue. On CPU it is off."""

    def unused(self) -> Iterator[str]:
        if self.max_steps is not None:
            yield "epochs"


class Autotune(Switched):
    """Sets `batch_size` before the first step, from real updates in processes of their own."""

    target_device_memory_mb: Natural = 0
    """The peak that a batch must stay within, in MiB. On CPU it is the resident memory of the whole process."""
    min_batch_size: Count = 1
    """The first size that is tried."""
    max_batch_size: Count | None = None
    """The last. Unset: `runner_config.batch_size`."""
    probe_steps: Count = 1
    """Updates in each probe."""
    binary_search: bool = True
    """After doubling, bisects between the last size that fits and the first that does not."""

    @model_validator(mode="after")
    def _check_range(self) -> "Autotune":
        if self.enabled and not self.target_device_memory_mb:
            raise BadKey("target_device_memory_mb", "is missing; give the memory that a step may take, in MiB")
        if self.max_batch_size and self.max_batch_size < self.min_batch_size:
            raise BadKey("max_batch_size", f"is {self.max_batch_size}, below min_batch_size ({self.min_batch_size})")
        return self


class TrainingSettings(Section, dialect=dialects.TRAINING):
    """Training keys that MindFormers does not have."""

    launch_mode: LaunchMode | None = None
    """How the run starts. Unset: it follows from `resume_training` and `load_checkpoint`."""
    sequence_kernel_override: Chosen[SequenceKernel] | None = None
    """Replaces the model's `sequence_kernel` during training."""
    tbptt_chunk_size: Count | None = None
    """Cuts each sample into chunks of this many tokens. The state crosses their borders; gradients do not."""
    tbptt_persist_across_steps: bool = False
    """Reads rows as streams, and carries the state from each step to the next."""
    min_logical_block_size: Count | None = None
    """Tokens that a stream runs for before its state is cleared. Unset: 16 samples."""
    max_skipped_steps: Count = 20
    """This many steps in a row with a non-finite gradient stop the run."""
    target_effective_batch_size: Count | None = None
    """Rows that a replica reads in a step, at least. It replaces `gradient_accumulation_steps`."""
    module_lr_scales: tuple[ModuleScale, ...] = ()
    """Factors on the learning rates of single modules."""
    init_transfer: InitTransfer = Field(default_factory=InitTransfer)
    """Changes to the weights of `load_checkpoint`."""
    startup_autotune: Autotune = Field(default_factory=Autotune)
    """The search for the batch size."""
    continual_backprop: ContinualBackpropSettings = Field(default_factory=ContinualBackpropSettings)
    """Replacement of neurons."""
    gdpo: GdpoSettings = Field(default_factory=GdpoSettings)
    """Training on rewards."""

    @property
    def carries_state(self) -> bool:
        """Whether a call of the model starts from the state that another left."""
        return self.tbptt_chunk_size is not None or self.tbptt_persist_across_steps

    def accumulation_steps(self, runner: RunnerConfig) -> int:
        target = self.target_effective_batch_size
        return math.ceil(target / runner.batch_size) if target else runner.gradient_accumulation_steps

    @model_validator(mode="after")
    def _check_scales(self) -> "TrainingSettings":
        targets = [scale.target for scale in self.module_lr_scales]
        for index, target in enumerate(targets):
            if target in targets[:index]:
                raise BadKey(f"module_lr_scales.{index}.target", f"names {target} a second time; keep one entry")
        return self

    def unused(self) -> Iterator[str]:
        if not self.tbptt_persist_across_steps:
            yield "min_logical_block_size"
