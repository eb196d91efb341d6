"""`lr_schedule`: MindFormers' learning-rate schedules and burn_dragon's, with their names and defaults."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field, model_validator

from dragon_ms.config import dialects
from dragon_ms.config.loader.section import (
    BadKey,
    Count,
    Fraction,
    Natural,
    NonNegative,
    OptionalCount,
    Positive,
    Section,
)
from dragon_ms.config.training.optimization import OptimizerSettings


class WarmUpSchedule(Section):
    """What the schedules that begin with a linear warm-up share."""

    rivals = (
        ("warmup_steps", "warmup_ratio"),
        ("decay_steps", "decay_ratio"),
        ("decay_start_steps", "decay_start_ratio"),
    )

    learning_rate: Positive
    """The peak rate."""
    warmup_steps: Natural = 0
    """Steps of linear warm-up."""
    warmup_ratio: Fraction | None = None
    """Warm-up as a share of `total_steps`; it replaces `warmup_steps`."""
    warmup_lr_init: NonNegative = 0.0
    """The rate of the first warm-up step."""
    total_steps: OptionalCount = None
    """Length of the schedule. Unset or -1: the run's."""

    def unused(self) -> Iterator[str]:
        ratios = {steps: getattr(self, ratio, None) for steps, ratio in self.rivals}
        yield from (steps for steps, ratio in ratios.items() if ratio is not None)
        if not (self.warmup_steps if self.warmup_ratio is None else self.warmup_ratio):
            yield "warmup_lr_init"


class ConstantWarmUpLR(WarmUpSchedule, dialect=dialects.SCHEDULE_WITHOUT_FLOOR):
    """Warm-up, then flat."""

    type: Literal["ConstantWarmUpLR"] = "ConstantWarmUpLR"
    """The schedule."""

    def unused(self) -> Iterator[str]:
        yield from super().unused()
        if not self.warmup_ratio:
            yield "total_steps"


class LinearWithWarmUpLR(WarmUpSchedule, dialect=dialects.SCHEDULE_WITHOUT_FLOOR):
    """Warm-up, then a line down to 0."""

    type: Literal["LinearWithWarmUpLR"] = "LinearWithWarmUpLR"
    """The schedule."""


class CosineWithWarmUpLR(WarmUpSchedule):
    """Warm-up, then a cosine down to `lr_end`."""

    type: Literal["CosineWithWarmUpLR"] = "CosineWithWarmUpLR"
    """The schedule."""
    lr_end: NonNegative = 0.0
    """The last rate."""
    num_cycles: Positive = 0.5
    """Periods of the cosine."""
    decay_steps: Count | None = None
    """The step at which the rate drops to `lr_end` and stays. Unset: `total_steps`."""
    decay_ratio: Fraction | None = None
    """That step as a share of `total_steps`."""


class CosineWithRestartsAndWarmUpLR(WarmUpSchedule):
    """Warm-up, then cosines that each start again from the peak."""

    type: Literal["CosineWithRestartsAndWarmUpLR"] = "CosineWithRestartsAndWarmUpLR"
    """The schedule."""
    lr_end: NonNegative = 0.0
    """The lowest rate."""
    num_cycles: Positive = 1.0
    """Number of descents."""
    decay_steps: Count | None = None
    """The step at which the rate drops to `lr_end` and stays. Unset: `total_steps`."""


class PolynomialWithWarmUpLR(WarmUpSchedule):
    """Warm-up, then a power law down to `lr_end`."""

    type: Literal["PolynomialWithWarmUpLR"] = "PolynomialWithWarmUpLR"
    """The schedule."""
    lr_end: NonNegative = 1e-7
    """The last rate."""
    power: Positive = 1.0
    """Exponent of the decay."""
    decay_steps: Count | None = None
    """Steps of decay. Unset: all after the warm-up."""


class WarmUpStableDecayLR(WarmUpSchedule):
    """Warm-up, flat, then a line down to `lr_end`."""

    type: Literal["WarmUpStableDecayLR"] = "WarmUpStableDecayLR"
    """The schedule."""
    lr_end: NonNegative = 1e-7
    """The last rate."""
    decay_start_steps: Natural | None = None
    """The step at which the decay starts."""
    decay_start_ratio: Fraction | None = None
    """The start of the decay as a share of `total_steps`."""

    @model_validator(mode="after")
    def _check_decay_start(self) -> "WarmUpStableDecayLR":
        if self.decay_start_steps is None and self.decay_start_ratio is None:
            raise BadKey("decay_start_steps", "is missing; set it, or decay_start_ratio")
        return self


class ConstantWithCoolDownLR(WarmUpSchedule):
    """Warm-up, flat, a cosine down to `lr_end1`, flat, then `lr_end2`."""

    type: Literal["ConstantWithCoolDownLR"] = "ConstantWithCoolDownLR"
    """The schedule."""
    keep_steps: Natural = 0
    """Steps at the peak."""
    decay_steps: Count | None = None
    """Steps of the cosine. Unset: `total_steps`."""
    decay_ratio: Fraction | None = None
    """The cosine's length as a share of `total_steps`."""
    num_cycles: Positive = 0.5
    """Periods of the cosine."""
    lr_end1: NonNegative = 0.0
    """The rate after the cosine."""
    final_steps: Natural = 0
    """Steps at `lr_end1`."""
    lr_end2: NonNegative | None = None
    """The rate after those. Unset: `lr_end1`."""

    def unused(self) -> Iterator[str]:
        yield from super().unused()
        if self.decay_steps and self.decay_ratio is None and not self.warmup_ratio:
            yield "total_steps"
        if self.lr_end2 is None:
            yield "final_steps"


class AnnealingSchedule(Section, dialect=dialects.ANNEALING_SCHEDULE):
    """What the two cosine annealing schedules share."""

    base_lr: Positive
    """The peak rate."""
    eta_min: NonNegative = 0.0
    """The lowest rate."""

    @property
    def learning_rate(self) -> float:
        return self.base_lr


class CosineAnnealingLR(AnnealingSchedule):
    """A cosine from `base_lr` down to `eta_min`."""

    type: Literal["CosineAnnealingLR"] = "CosineAnnealingLR"
    """The schedule."""
    t_max: Count
    """Steps from the peak to the lowest rate."""


class CosineAnnealingWarmRestarts(AnnealingSchedule):
    """Cosine descents that each start again from `base_lr`."""

    type: Literal["CosineAnnealingWarmRestarts"] = "CosineAnnealingWarmRestarts"
    """The schedule."""
    t_0: Count
    """Steps of the first descent."""
    t_mult: Count = 1
    """Each descent is this many times as long as the one before."""


class DragonSchedule(Section, dialect=dialects.DRAGON_SCHEDULE):
    """What burn_dragon's schedules share. A warm-up's first step already has a rate above 0."""

    learning_rate: Positive
    """The peak rate."""
    total_steps: OptionalCount = None
    """Length of the schedule. Unset or -1: the run's."""


class ConstantSchedule(DragonSchedule):
    """Flat."""

    type: Literal["constant"] = "constant"
    """The schedule."""

    def unused(self) -> Iterator[str]:
        yield "total_steps"


class BitNetSchedule(DragonSchedule):
    """Warm-up for a twentieth of the steps (at most 375), flat to the middle, then a line down to two thirds."""

    type: Literal["bitnet"] = "bitnet"
    """The schedule."""


class CosineSchedule(DragonSchedule):
    """Warm-up, then a cosine down to `min_lr`."""

    type: Literal["cosine"] = "cosine"
    """The schedule."""
    min_lr: NonNegative = 0.0
    """The last rate."""
    warmup_steps: Natural = 0
    """Steps of linear warm-up."""

    @model_validator(mode="after")
    def _check_floor(self) -> "CosineSchedule":
        if self.min_lr > self.learning_rate:
            raise BadKey("min_lr", f"is {self.min_lr}, above learning_rate ({self.learning_rate})")
        return self


class LinearSchedule(DragonSchedule):
    """A line to `final_lr`."""

    type: Literal["linear"] = "linear"
    """The schedule."""
    final_lr: NonNegative
    """The last rate."""


class ExponentialSchedule(DragonSchedule):
    """Each step's rate is `gamma` times the one before."""

    type: Literal["exponential"] = "exponential"
    """The schedule."""
    gamma: Annotated[float, Field(gt=0, le=1)]
    """The factor."""


class StepSchedule(DragonSchedule):
    """The rate is multiplied by `gamma` every `step_size` steps."""

    type: Literal["step"] = "step"
    """The schedule."""
    gamma: Positive = 0.1
    """The factor."""
    step_size: Count | None = None
    """Steps at each rate. Unset: `total_steps`."""


class NoamSchedule(DragonSchedule):
    """Linear warm-up, then the inverse square root of the step. `learning_rate` is a factor here, not the peak."""

    type: Literal["noam"] = "noam"
    """The schedule."""
    warmup_steps: Count | None = None
    """Steps of warm-up. Unset: `total_steps`."""
    model_size: Count | None = None
    """The rate is divided by its square root. Unset: the model's width."""


Schedule = Annotated[
    ConstantWarmUpLR
    | LinearWithWarmUpLR
    | CosineWithWarmUpLR
    | CosineWithRestartsAndWarmUpLR
    | PolynomialWithWarmUpLR
    | WarmUpStableDecayLR
    | ConstantWithCoolDownLR
    | CosineAnnealingLR
    | CosineAnnealingWarmRestarts
    | ConstantSchedule
    | BitNetSchedule
    | CosineSchedule
    | LinearSchedule
    | ExponentialSchedule
    | StepSchedule
    | NoamSchedule,
    Field(discriminator="type"),
]


def default_schedule(optimizer: OptimizerSettings) -> Schedule:
    """For a file without `lr_schedule`."""
    if optimizer.schedule_mode == "bdh_reference":
        return ConstantWarmUpLR(learning_rate=optimizer.learning_rate)
    return BitNetSchedule(learning_rate=optimizer.learning_rate)
