"""`training.continual_backprop`: the steady replacement of the least useful neurons."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from dragon_ms.config.loader.section import Count, NonNegative, Positive, Switched


class ContinualBackpropSettings(Switched):
    """Draws the least useful neurons anew. A feature is one neuron index, taken in all heads at once."""

    target: Literal["shared_lowrank_latents"] = "shared_lowrank_latents"
    """What is replaced."""
    utility_decay: Annotated[float, Field(ge=0, lt=1)] = 0.99
    """Decay of the running means of a feature's activity."""
    replacement_rate: Positive = 1e-4
    """The share of the mature features that is replaced for each update."""
    maturity_steps: Count = 100
    """Updates for which a new feature is safe."""
    sample_interval_steps: Count = 8
    """Updates between measurements of the activity."""
    replace_interval_steps: Count = 64
    """Updates between replacements."""
    utility_epsilon: Positive = 1e-6
    """Floor of the incoming weights' norm, which divides the utility."""
    lr_coupling: Literal["none", "global_ratio", "target_group_ratio"] = "none"
    """Scales replacement by the current rate over the schedule's `learning_rate`, or by the module factors too."""
    lr_coupling_power: NonNegative = 1.0
    """Exponent of that ratio."""

    def unused(self) -> Iterator[str]:
        yield from super().unused()
        if self.enabled and self.lr_coupling == "none":
            yield "lr_coupling_power"
