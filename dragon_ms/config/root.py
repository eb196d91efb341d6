"""The top level of a YAML file, and the rules that span its sections."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import Field, ValidationError, model_validator

from dragon_ms.config import combinations
from dragon_ms.config.architecture import Architecture
from dragon_ms.config.callbacks import Callback, CheckpointMonitor, MFLossMonitor, TensorBoardSettings
from dragon_ms.config.data import DatasetSettings, TokenizerSettings
from dragon_ms.config.explain import validate
from dragon_ms.config.generation import GenerationSettings
from dragon_ms.config.model import ModelSection, SequenceKernel
from dragon_ms.config.optimization import LossScale, OptimizerSettings, RunnerWrapper
from dragon_ms.config.parallel import ParallelConfig, ParallelSettings, RecomputeConfig
from dragon_ms.config.run import ContextSettings, LaunchMode, RunnerConfig, TrainingSettings
from dragon_ms.config.schedules import Schedule, default_schedule
from dragon_ms.config.section import BadKey, Count, Natural, OptionalPath, Refused, Section, Seed, Text, UserPath
from dragon_ms.config.training_rules import check_training, lift_paths, unused_training_keys

_GPU_ONE_CHUNK = 2048


class Config(Section):
    """The settings of a job."""

    inert = (
        *("trainer", "use_legacy", "use_legacy_format", "train_precision_sync", "infer_precision_sync", "processor"),
        *("train_dataset_task", "eval_dataset_task", "eval_callbacks", "metric", "print_separate_loss"),
        *("load_ckpt_format", "load_ckpt_async", "src_strategy_path_or_dir", "transform_process_num", "balanced_load"),
        *("reshard_worker_num", "layer_decay", "lr_scale_factor", "init_start_profile", "profile_pipeline", "mstx"),
        *("profile_level", "auto_tune", "filepath_prefix", "autotune_per_step", "exclude_cann_cpu", "register_path"),
        *("postprocess_use_numpy", "save_file"),
    )
    refused: ClassVar = {
        "layer_scale": Refused("a learning rate for each layer (BDH's layers share their weights)"),
        "lr_scale": Refused("scaling the learning rate by the batch size"),
        "micro_batch_interleave_num": Refused("interleaved copies of a batch", (1,)),
        "eval_epoch_interval": Refused("validation by epoch (set eval_step_interval)", (-1,)),
        "ignore_data_skip": Refused("resuming from the start of the data"),
        "data_skip_steps": Refused("skipping batches", (0,)),
        "no_load_optim": Refused("resuming without optimizer state (set load_checkpoint alone)"),
        "pretrained_model_dir": Refused("a Hugging Face model folder (set load_checkpoint)", ("",)),
        "remote_save_url": Refused("saving to object storage", ("",)),
        "adapter_id": Refused("LoRA adapters", ()),
        "moe_config": Refused("a mixture of experts", (1,), "expert_num"),
        "swap_config": Refused("swapping activations to the host", switch="swap"),
        "monitor_config": Refused("MindFormers' state monitor", switch="monitor_on"),
        "startup_autotune": Refused("this table at the top level (move it under training)", switch="enabled"),
    }

    run_mode: Literal["train", "finetune", "eval", "predict"] = "train"
    """What the job does. `finetune` is `train` from the weights in `load_checkpoint`."""
    seed: Seed = 0
    """Seed of the first weights, the batches and dropout."""
    output_dir: UserPath = Path("output")
    """The run's folder."""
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
    eval_step_interval: Count = 100
    """Steps between validations."""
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
    lr_schedule: Schedule = Field(default_factory=lambda given: default_schedule(given["optimizer"]))
    """The learning rate. Unset: as `optimizer.learning_rate` and `optimizer.schedule_mode` say."""
    runner_wrapper: RunnerWrapper = Field(default_factory=RunnerWrapper)
    """Clipping and loss scaling."""
    parallel_config: ParallelConfig = Field(default_factory=ParallelConfig)
    """The device mesh."""
    parallel: ParallelSettings = Field(default_factory=ParallelSettings)
    """MindSpore's parallel context."""
    recompute_config: RecomputeConfig = Field(default_factory=RecomputeConfig)
    """Recomputed activations."""
    callbacks: tuple[Callback, ...] = ()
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
    def sequence_kernel_override(self) -> SequenceKernel | None:
        """`training.sequence_kernel_override`. Unset on a GPU, short calls of linear attention are one chunk."""
        suits_gpu = self.model_settings.has_default_memory and self.kernel_block_size <= _GPU_ONE_CHUNK
        if not self.training.sequence_kernel_override and self.context.device_target == "GPU" and suits_gpu:
            return SequenceKernel(executor="dense_score_short_context")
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
        return next((entry for entry in self.callbacks if isinstance(entry, MFLossMonitor)), MFLossMonitor())

    @property
    def checkpoint_monitor(self) -> CheckpointMonitor:
        return next((entry for entry in self.callbacks if isinstance(entry, CheckpointMonitor)), CheckpointMonitor())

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

    def with_model(self, settings: Architecture) -> "Config":
        """A copy with other model settings, such as the same with `vocab_size` filled in."""
        return validate(Config, self.stated_with(model={"model_config": settings}))

    @classmethod
    def prepare(cls, given: Any) -> Any:
        return lift_paths(given)

    def unused(self) -> Iterator[str]:
        yield from unused_training_keys(self)
        if "lr_schedule" in self.model_fields_set:
            yield "optimizer.learning_rate"
        has_pipeline = self.parallel_config.pipeline_stage > 1
        yield "runner_config.gradient_accumulation_steps" if has_pipeline else "parallel_config.micro_batch_num"

    @model_validator(mode="after")
    def _check_start(self) -> "Config":
        mode = self.launch_mode
        if self.run_mode == "finetune" and mode == "fresh":
            raise BadKey("run_mode", "is finetune, which needs the weights to start from; set load_checkpoint")
        if mode == "init_from_checkpoint" and not self.load_checkpoint:
            raise BadKey("training.launch_mode", f"is {mode}, which needs load_checkpoint")
        if mode == "fresh" and self.load_checkpoint:
            raise BadKey("training.launch_mode", "is fresh, but load_checkpoint is set; remove one of them")
        if self.resume_training and not mode.startswith("resume"):
            raise BadKey("training.launch_mode", f"is {mode}, but resume_training is set; remove one of them")
        return self

    @model_validator(mode="after")
    def _check_across_sections(self) -> "Config":
        types = [callback.type for callback in self.callbacks]
        for index, name in enumerate(types):
            if name in types[:index]:
                raise BadKey(f"callbacks.{index}", f"is a second {name}; merge the two")
        chunk, length = self.training.tbptt_chunk_size, self.model_settings.seq_length
        may_inherit = self.load_checkpoint and "seq_length" not in self.model_settings.model_fields_set
        if chunk and chunk > length and not may_inherit:
            raise BadKey("training.tbptt_chunk_size", f"is {chunk}, longer than a sample (seq_length is {length})")
        if self.profile and self.profile_start_step > self.profile_stop_step:
            raise BadKey("profile_stop_step", f"is before profile_start_step ({self.profile_start_step})")
        self.model_settings.check_job(self)
        try:
            _ = self.training_model_settings
        except ValidationError as error:
            cause = error.errors()[0]["ctx"]["error"]
            raise BadKey("training.sequence_kernel_override", f"does not fit the model: {cause.key} {cause}") from None
        for check in (check_training, combinations.check_job):
            check(self)
        return self
