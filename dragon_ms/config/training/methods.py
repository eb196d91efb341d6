"""`training.gdpo` and `training.continual_backprop`: the methods that change what a step does."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from dragon_ms.config import dialects
from dragon_ms.config.loader.section import (
    BadKey,
    Count,
    Fraction,
    NonNegative,
    OptionalPath,
    Positive,
    Section,
    Switched,
)


class HardGate(Section):
    """The hard reward below which a continuation's easy reward counts as 0. A bare name is the type."""

    type: Literal["percentile", "fixed", "off"] = "percentile"
    """`percentile` takes the group's `quantile`, and `fixed` takes `threshold`."""
    quantile: Fraction = 0.5
    """Interpolated linearly."""
    threshold: float | None = None
    """The fixed value."""

    @classmethod
    def prepare(cls, given: Any) -> Any:
        return {"type": given} if isinstance(given, str) else given

    @model_validator(mode="after")
    def _check_threshold(self) -> "HardGate":
        if self.type == "fixed" and self.threshold is None:
            raise BadKey("threshold", "is missing, and a fixed gate needs it")
        return self

    def unused(self) -> Iterator[str]:
        yield from (key for kind, key in {"percentile": "quantile", "fixed": "threshold"}.items() if kind != self.type)


class GdpoSettings(Switched, dialect=dialects.GDPO):
    """Trains on groups of the model's own continuations of prompts, in place of a corpus."""

    prompts: OptionalPath = None
    """One prompt a line; or a `.jsonl` file of objects with `prompt`, whose other fields go to the rewards."""
    hard_reward: str | None = None
    """`module:function`, which is called with the prompt and the continuation: the goal that matters most."""
    easy_reward: str | None = None
    """`module:function`: a second goal, which counts only where the hard reward passes its gate."""
    group_size: Count = 8
    """Continuations of each prompt. It must divide the global batch."""
    max_new_tokens: Count = 64
    """Tokens in a continuation, unless the end-of-document token comes first."""
    updates_per_rollout: Count = 1
    """Steps that learn from the same continuations."""
    hard_weight: NonNegative = 1.0
    """Weight of the standardised hard reward."""
    easy_weight: NonNegative = 1.0
    """Weight of the standardised easy reward."""
    hard_gate: HardGate = Field(default_factory=HardGate)
    """Where the easy reward counts."""
    norm_epsilon: NonNegative = 1e-6
    """Added to each variance; at least 1e-12."""
    advantage_clip: NonNegative = 0.0
    """Bound on the size of an advantage; 0 for none."""
    policy_weight: NonNegative = 1.0
    """Factor on the loss."""
    policy_clip_range: NonNegative = 0.2
    """How far a continuation's probability may move within a rollout; 0 gives the plain policy gradient."""

    @model_validator(mode="after")
    def _check_needs(self) -> "GdpoSettings":
        if not self.enabled:
            return self
        if self.prompts is None:
            raise BadKey("prompts", "is missing; name a file with one prompt a line")
        for key in ("hard_reward", "easy_reward"):
            if not re.fullmatch(r"\w+(\.\w+)*:\w+", getattr(self, key) or ""):
                raise BadKey(key, f"must name a function as module:function, but is {getattr(self, key)!r}")
        if self.group_size < 2:
            raise BadKey("group_size", "is 1, so no continuation is better than its group and nothing is learned")
        return self

    def unused(self) -> Iterator[str]:
        yield from super().unused()
        if self.enabled and self.updates_per_rollout == 1:
            yield "policy_clip_range"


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
