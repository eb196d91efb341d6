"""`callbacks` and `tensorboard`: what a run logs and saves."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from dragon_ms.config.section import Count, NonNegative, OptionalCount, OptionalPath, Positive, Refused, Section


class MFLossMonitor(Section):
    """The log line."""

    inert = ("print_separate_loss", "calculate_per_token_loss", "check_for_nan_in_loss_and_grad")

    type: Literal["MFLossMonitor"] = "MFLossMonitor"
    """The callback."""
    per_print_times: Count = 1
    """Steps between log lines."""
    peak_tflops: Positive | None = None
    """One device's peak rate, for model FLOP utilisation. Unset: a CPU's follows from its clock and vector width."""


class CheckpointMonitor(Section):
    """Checkpoints. The last step is always saved."""

    aliases: ClassVar = {"save_interleaved_steps": "save_checkpoint_steps"}
    inert = ("prefix", "integrated_save", "use_legacy_format", "save_network_params", "save_trainable_params")
    refused: ClassVar = {
        "checkpoint_format": Refused("checkpoints that are not safetensors (see `dragon convert`)", ("safetensors",)),
        "directory": Refused("checkpoints outside output_dir", ("",)),
        "keep_checkpoint_per_n_minutes": Refused("keeping checkpoints by the clock", (0,)),
        "save_optimizer": Refused("checkpoints without optimizer state (see `dragon convert`)", (True,)),
        "enc_key": Refused("encrypted checkpoints", ()),
    }

    type: Literal["CheckpointMonitor"] = "CheckpointMonitor"
    """The callback."""
    save_checkpoint_steps: Count = 2000
    """Steps between checkpoints."""
    save_checkpoint_seconds: NonNegative | None = 1800
    """The longest time between checkpoints, whatever the steps. 0 or null turns the clock off."""
    keep_checkpoint_max: OptionalCount = 5
    """How many of the newest stay, beside the best by validation and the last before a divergence. -1 keeps all."""
    async_save: bool = False
    """Writes in the background while training goes on."""
    remove_redundancy: bool = False
    """A slice that several ranks hold is written by one of them only."""


Callback = Annotated[MFLossMonitor | CheckpointMonitor, Field(discriminator="type")]


class TensorBoardSettings(Section):
    """TensorBoard's event files."""

    inert = ("tensorboard_queue_size", "log_loss_scale_to_tensorboard", "log_timers_to_tensorboard")

    tensorboard_dir: OptionalPath = None
    """Their folder. Unset: `tensorboard` in the output folder."""
