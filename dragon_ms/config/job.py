"""The top level of a YAML file, and the rules that span its sections."""

import math
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, ValidationError, model_validator

from dragon_ms.config import dialects
from dragon_ms.config.data import DatasetSettings
from dragon_ms.config.generation import GenerationSettings
from dragon_ms.config.loader.errors import validate
from dragon_ms.config.loader.section import (
    BadKey,
    Count,
    Natural,
    OptionalCount,
    OptionalPath,
    Section,
    Seed,
    Text,
    UserPath,
)
from dragon_ms.config.model import ModelSection
from dragon_ms.config.model.architecture import Architecture, Usage
from dragon_ms.config.model.core import CoreSettings, SequenceKernel
from dragon_ms.config.parallel import ParallelConfig, ParallelSettings, RecomputeConfig
from dragon_ms.config.registry import Chosen
from dragon_ms.config.tokenizer import TokenizerSettings
from dragon_ms.config.training.callbacks import CallbackSettings, CheckpointMonitor, MFLossMonitor, TensorBoardSettings
from dragon_ms.config.training.optimization import LossScale, OptimizerSettings, RunnerWrapper
from dragon_ms.config.training.run import ContextSettings, LaunchMode, RunnerConfig, TrainingSettings
from dragon_ms.config.training.schedules import ScheduleSettings, default_schedule

_GPU_ONE_CHUNK = 2048
_SAMPLES_IN_STREAM = 16


class Config(Section, dialect=dialects.TOP_LEVEL):
    """The settings of a job."""

    run_mode: Literal["train", "finetune", "eval", "predict"] = "train"
    """What the job does. `finetune` is `train` from the weights in `load_checkpoint`."""
    seed: Seed = 0
    """Seed of the first weights, the batches and dropout."""
    output_dir: UserPath = Path("output")
    """The run's folder."""
    register_path: OptionalPath = None
    """A folder of your own callbacks, datasets, memories and schedules, which is imported."""
    load_checkpoint: OptionalPath = None
    """A run folder, a checkpoint or an export to start from. Without `resume_training` only its weights are read."""
    resume_training: bool = False
    """Continues from the newest whole checkpoint in `output_dir`, or starts afresh where there is none."""
    auto_trans_ckpt: bool = False
    """Lets a job resume from a checkpoint of another parallel layout."""
    only_save_strategy: bool = False
    """Writes the strategy files and stops, as `dragon plan` does."""
    use_parallel: bool = False
    """Runs on several workers, as `parallel_config` lays them out."""
    do_eval: bool = True
    """Validates during training, where the data has a validation part."""
    eval_step_interval: OptionalCount = 100
    """Steps between validations. With -1, only the last step is validated."""
    input_data: Text | tuple[Text, ...] | None = None
    """Prompts of `run_mode: predict`, in place of `generation.prompt`."""
    predict_batch_size: Count | None = None
    """Prompts that are continued together. Unset: all."""
    profile: bool = False
    """Writes MindSpore's profile of some steps to the output folder."""
    profile_start_step: Count = 1
    """First step of the profile."""
    profile_stop_step: Count = 10
    """Last step of the profile."""
    profile_memory: bool = False
    """Records device memory in the profile."""
    profile_communication: bool = False
    """Records collectives in the profile."""
    profile_rank_ids: tuple[Natural, ...] | None = None
    """Ranks that are profiled. Unset: all."""

    context: ContextSettings = Field(default_factory=ContextSettings)
    """The device."""
    model: ModelSection = Field(default_factory=ModelSection)
    """The model."""
    tokenizer: TokenizerSettings | None = None
    """Unset: `byte` for text, and `pretokenized` with the model's `vocab_size` for Megatron and mock data."""
    train_dataset: DatasetSettings | None = None
    """The data to train on."""
    eval_dataset: DatasetSettings | None = None
    """The data to validate on, in place of the training data's validation part."""
    runner_config: RunnerConfig = Field(default_factory=RunnerConfig)
    """The batch and the length of the run."""
    training: TrainingSettings = Field(default_factory=TrainingSettings)
    """Carried state and other training keys."""
    optimizer: OptimizerSettings = Field(default_factory=OptimizerSettings)
    """The optimizer."""
    lr_schedule: Chosen[ScheduleSettings] = Field(default_factory=lambda given: default_schedule(given["optimizer"]))
    """The learning rate. Unset: as `optimizer.learning_rate` and `optimizer.schedule_mode` say."""
    runner_wrapper: RunnerWrapper = Field(default_factory=RunnerWrapper)
    """Clipping and loss scaling."""
    parallel_config: ParallelConfig = Field(default_factory=ParallelConfig)
    """The device mesh."""
    parallel: ParallelSettings = Field(default_factory=ParallelSettings)
    """MindSpore's parallel context."""
    recompute_config: RecomputeConfig = Field(default_factory=RecomputeConfig)
    """Recomputed activations."""
    callbacks: Annotated[tuple[Chosen[CallbackSettings], ...], BeforeValidator(lambda entries: entries or ())] = ()
    """Logging and saving. A callback that is not listed runs with its defaults."""
    tensorboard: TensorBoardSettings = Field(default_factory=TensorBoardSettings)
    """TensorBoard."""
    generation: GenerationSettings = Field(default_factory=GenerationSettings)
    """Sampling."""

    @property
    def model_settings(self) -> Architecture:
        """`model.model_config`, whose own name pydantic reserves."""
        return self.model.settings

    @property
    def kernel_block_size(self) -> int:
        """Tokens of a row in one call of the model during training."""
        return self.training.tbptt_chunk_size or self.model_settings.seq_length

    @property
    def stream_length(self) -> int:
        """Tokens, in whole samples, over which `tbptt_persist_across_steps` carries a row's state."""
        window, least = self.model_settings.seq_length, self.training.min_logical_block_size
        return window * (math.ceil(least / window) if least else _SAMPLES_IN_STREAM)

    @property
    def sequence_kernel_override(self) -> SequenceKernel | None:
        """`training.sequence_kernel_override`. Unset on a GPU, short calls of linear attention are one chunk."""
        model = self.model_settings
        has_default_memory = (
            isinstance(model, CoreSettings) and model.sequence_kernel.as_written() == "linear_attention"
        )
        suits_gpu = has_default_memory and self.kernel_block_size <= _GPU_ONE_CHUNK
        if not self.training.sequence_kernel_override and self.context.device_target == "GPU" and suits_gpu:
            return SequenceKernel.model_validate({"executor": "dense_score_short_context"})
        return self.training.sequence_kernel_override

    @property
    def training_model_settings(self) -> Architecture:
        """The model's settings with `sequence_kernel_override` applied."""
        override = self.sequence_kernel_override
        return self.model_settings.replace(sequence_kernel=override) if override else self.model_settings

    @property
    def micro_batches(self) -> int:
        """Micro-batches in a step: the pipeline's, or else the accumulation steps."""
        mesh = self.parallel_config
        return mesh.micro_batch_num if mesh.pipeline_stage > 1 else self.training.accumulation_steps(self.runner_config)

    @property
    def global_batch_size(self) -> int:
        return self.runner_config.batch_size * self.parallel_config.data_parallel * self.micro_batches

    @property
    def splits_vocabulary(self) -> bool:
        """The opposite of `vocab_emb_dp`. Unset, the architecture decides, if its vocabulary divides."""
        mesh, model = self.parallel_config, self.model_settings
        if "vocab_emb_dp" in mesh.model_fields_set:
            return not mesh.vocab_emb_dp
        return model.splits_vocabulary and model.vocab_size is not None and model.vocab_size % mesh.model_parallel == 0

    @property
    def loss_monitor(self) -> MFLossMonitor:
        return next(
            (entry for entry in self.callbacks if isinstance(entry, MFLossMonitor)), MFLossMonitor.model_validate({})
        )

    @property
    def checkpoint_monitor(self) -> CheckpointMonitor:
        return next(
            (entry for entry in self.callbacks if isinstance(entry, CheckpointMonitor)),
            CheckpointMonitor.model_validate({}),
        )

    @property
    def loss_scale(self) -> LossScale:
        """`runner_wrapper.scale_sense`, or its default for the model's precision."""
        if self.runner_wrapper.scale_sense:
            return self.runner_wrapper.scale_sense
        return LossScale() if self.model_settings.compute_dtype == "float16" else LossScale.model_validate(1.0)

    @property
    def launch_mode(self) -> LaunchMode:
        """`training.launch_mode`, or what `resume_training` and `load_checkpoint` amount to."""
        if self.training.launch_mode:
            return self.training.launch_mode
        if self.resume_training:
            return "resume_latest_checkpoint_if_present"
        return "init_from_checkpoint" if self.load_checkpoint else "fresh"

    def validates_after(self, step: int) -> bool:
        """Whether a step is due by `eval_step_interval`."""
        return self.eval_step_interval is not None and step % self.eval_step_interval == 0

    def with_model(self, settings: Architecture) -> "Config":
        """A copy with other model settings, such as the same with `vocab_size` filled in."""
        return validate(Config, self.stated_with(model={"model_config": settings}))

    @classmethod
    def prepare(cls, given: Any) -> Any:
        return dialects.gather_skip_keys(dialects.lift_paths(given))

    @model_validator(mode="after")
    def _check_across_sections(self) -> "Config":
        _check_job(self)
        return self


Problems = Iterator[tuple[str, str]]
"""Dotted keys, each with what is wrong."""


def _check_job(config: Config) -> None:
    for key, problem in chain(_start_problems(config), _run_problems(config)):
        raise BadKey(key, problem)
    config.model_settings.check_job(_usage(config))
    for key, problem in chain(_training_problems(config), _cache_problems(config)):
        raise BadKey(key, problem)


def _usage(config: Config) -> Usage:
    training, mesh, mode = config.training, config.parallel_config, config.parallel.parallel_mode
    ways = {key: getattr(mesh, key) for key in ("model_parallel", "context_parallel", "pipeline_stage")}
    ways["semi_auto_parallel"] = mesh.data_parallel if mode == "semi_auto_parallel" else 1
    carrying_key = "tbptt_chunk_size" if training.tbptt_chunk_size else "tbptt_persist_across_steps"
    return Usage(
        device_target=config.context.device_target,
        layouts=frozenset(key for key in ways if config.use_parallel and ways[key] > 1),
        is_partitioned=config.use_parallel and mode != "data_parallel",
        carrying_key=carrying_key if training.carries_state else None,
        overrides_memory=training.sequence_kernel_override is not None,
        replaces_neurons=training.continual_backprop.enabled,
    )


def _cache_problems(config: Config) -> Problems:
    pipeline = config.parallel.pipeline_config
    caches, connector = pipeline.communication == "block_residual_cache", "block_attention_residual"
    if pipeline.cache.enabled and not caches:
        yield "parallel.pipeline_config.cache.enabled", "needs communication: block_residual_cache"
    has_blocks = getattr(config.model_settings, "residual_connector", None) == connector
    if caches and config.parallel_config.pipeline_stage > 1 and not has_blocks:
        problem = f"is block_residual_cache, which needs the model's residual_connector to be {connector}"
        yield "parallel.pipeline_config.communication", problem


def _start_problems(config: Config) -> Problems:
    mode = config.launch_mode
    if config.run_mode == "finetune" and mode == "fresh" and not config.load_checkpoint:
        yield "run_mode", "is finetune, which needs the weights to start from; set load_checkpoint"
    if mode == "init_from_checkpoint" and not config.load_checkpoint:
        yield "training.launch_mode", f"is {mode}, which needs load_checkpoint"
    if mode == "fresh" and config.load_checkpoint:
        yield "training.launch_mode", "is fresh, but load_checkpoint is set; remove one of them"
    if config.resume_training and not mode.startswith("resume"):
        yield "training.launch_mode", f"is {mode}, but resume_training is set; remove one of them"


def _run_problems(config: Config) -> Problems:
    types = [callback.type for callback in config.callbacks]
    for index, name in enumerate(types):
        if name in types[:index] and not config.callbacks[index].part_file:
            yield f"callbacks.{index}", f"is a second {name}; merge the two"
    chunk, length = config.training.tbptt_chunk_size, config.model_settings.seq_length
    may_inherit = config.load_checkpoint and "seq_length" not in config.model_settings.model_fields_set
    if chunk and chunk > length and not may_inherit:
        yield "training.tbptt_chunk_size", f"is {chunk}, longer than a sample (seq_length is {length})"
    if config.profile and config.profile_start_step > config.profile_stop_step:
        yield "profile_stop_step", f"is before profile_start_step ({config.profile_start_step})"


def _training_problems(config: Config) -> Problems:
    try:
        _ = config.training_model_settings
    except ValidationError as error:
        cause = error.errors()[0]["ctx"]["error"]
        yield "training.sequence_kernel_override", f"does not fit the model: {cause.key} {cause}"
    training, mesh = config.training, config.parallel_config
    sliced = config.use_parallel and mesh.model_parallel * mesh.context_parallel * mesh.pipeline_stage > 1
    if config.optimizer.grad_clip_value and config.runner_wrapper.use_clip_grad:
        yield "optimizer.grad_clip_value", "is set, and so is runner_wrapper.use_clip_grad; clip in one way only"
    if training.target_effective_batch_size and mesh.pipeline_stage > 1:
        yield "training.target_effective_batch_size", "sets accumulation, which a pipeline lacks; use micro_batch_num"
    if training.init_transfer.enabled:
        if config.launch_mode == "resume_exact_run":
            yield "training.init_transfer", "is set, but resume_exact_run takes it from the checkpoint; remove it"
        if not config.load_checkpoint:
            yield "training.init_transfer", "needs the weights to start from; set load_checkpoint"
    if training.startup_autotune.enabled:
        search, most = training.startup_autotune, config.runner_config.batch_size
        if not search.max_batch_size and search.min_batch_size > most:
            yield "training.startup_autotune.min_batch_size", f"is above batch_size ({most}); set max_batch_size"
        if sliced:
            yield "training.startup_autotune", "probes whole replicas; `dragon plan` estimates a split model's memory"
    if training.continual_backprop.enabled:
        yield from (("training.continual_backprop", problem) for problem in _replacement_problems(config, sliced))
    if training.gdpo.enabled:
        yield from _gdpo_problems(config, sliced)


def _replacement_problems(config: Config, sliced: bool) -> Iterator[str]:
    if config.training.continual_backprop.lr_coupling != "none" and not config.lr_schedule.peak:
        yield f"follows the rate's share of its peak; give {config.lr_schedule.type} an attribute learning_rate"
    if config.optimizer.type == "Muon":
        yield "clears Adam's moments, so it cannot be used with Muon"
    if sliced or (config.use_parallel and config.parallel_config.data_parallel > 1):
        yield "works in one process only; pass --use_parallel False"


def _gdpo_problems(config: Config, sliced: bool) -> Problems:
    gdpo, rows, length = config.training.gdpo, config.global_batch_size, config.model_settings.seq_length
    replicated = config.use_parallel and config.parallel_config.data_parallel > 1
    if sliced or (replicated and config.parallel.parallel_mode != "data_parallel"):
        yield "training.gdpo", "samples from a whole model: use data_parallel alone, with parallel.parallel_mode 0"
    if config.training.tbptt_persist_across_steps:
        yield "training.tbptt_persist_across_steps", "reads streams of a corpus, which GDPO does not have"
    if config.training.startup_autotune.enabled:
        yield "training.startup_autotune", "could choose a batch that is not whole groups; with GDPO set batch_size"
    if rows % gdpo.group_size:
        yield "training.gdpo.group_size", f"is {gdpo.group_size}, which does not divide the global batch of {rows} rows"
    # A fine-tune's seq_length may yet come from its parent.
    if "seq_length" in config.model_settings.model_fields_set and gdpo.max_new_tokens > length:
        yield "training.gdpo.max_new_tokens", f"is {gdpo.max_new_tokens}, more than seq_length ({length})"
