"""`lr_schedule`: MindFormers' learning-rate schedules and burn_dragon's, with their names and defaults.

The rates are theirs too, except that none goes negative or rises again: past the end of its decay a schedule holds.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from numbers import Real
from typing import Annotated, Any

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
)
from dragon_ms.config.registry import PartSettings, register
from dragon_ms.config.training.optimization import OptimizerSettings
from dragon_ms.errors import ConfigError


class ScheduleSettings(PartSettings):
    """`lr_schedule`. A built-in schedule computes its own rates, and a user's is asked for them."""

    part_kind = "schedule"

    type: str
    """The schedule."""

    @cached_property
    def schedule(self) -> Any:
        return self.build()

    @property
    def peak(self) -> float | None:
        """The rate that continual backprop measures the current one against."""
        return getattr(self.schedule if self.part_file else self, "learning_rate", None)

    def rate(self, step: int, total_steps: int) -> float:
        rate = self.schedule.rate(step, total_steps)
        if not (isinstance(rate, Real) and 0 <= float(rate) < math.inf):
            raise ConfigError(f"{self.type}.rate gives {rate!r} for step {step}, but must give a number from 0 up")
        return float(rate)


class Schedule(ABC):
    """A learning rate as a pure function of the step, so that a resumed run and every rank agree on it."""

    part_settings = ScheduleSettings

    @abstractmethod
    def rate(self, step: int, total_steps: int) -> float:
        """The rate of the update that follows `step` earlier ones, in a run of `total_steps`."""


class WarmUpSchedule(ScheduleSettings):
    """What the schedules that begin with a linear warm-up share."""

    exclusive = (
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
        ratios = {steps: getattr(self, ratio, None) for steps, ratio in self.exclusive}
        yield from (steps for steps, ratio in ratios.items() if ratio is not None)
        if not (self.warmup_steps if self.warmup_ratio is None else self.warmup_ratio):
            yield "warmup_lr_init"

    def rate(self, step: int, total_steps: int) -> float:
        total = self.total_steps or total_steps
        warmup = _steps(self.warmup_steps, self.warmup_ratio, total)
        if step < warmup:
            return _between(self.warmup_lr_init, self.learning_rate, step / warmup)
        return self._after_warmup(step, warmup, total)

    def _after_warmup(self, step: int, warmup: int, total: int) -> float:
        return self.learning_rate


@register
class ConstantWarmUpLR(WarmUpSchedule, dialect=dialects.SCHEDULE_WITHOUT_FLOOR):
    """Warm-up, then flat."""

    def unused(self) -> Iterator[str]:
        yield from super().unused()
        if not self.warmup_ratio:
            yield "total_steps"


@register
class LinearWithWarmUpLR(WarmUpSchedule, dialect=dialects.SCHEDULE_WITHOUT_FLOOR):
    """Warm-up, then a line down to 0."""

    def _after_warmup(self, step: int, warmup: int, total: int) -> float:
        return _between(0.0, self.learning_rate, (total - step) / max(1, total - warmup))


@register
class CosineWithWarmUpLR(WarmUpSchedule):
    """Warm-up, then a cosine down to `lr_end`."""

    lr_end: NonNegative = 0.0
    """The last rate."""
    num_cycles: Positive = 0.5
    """Periods of the cosine."""
    decay_steps: Count | None = None
    """The step at which the rate drops to `lr_end` and stays. Unset: `total_steps`."""
    decay_ratio: Fraction | None = None
    """That step as a share of `total_steps`."""

    def _after_warmup(self, step: int, warmup: int, total: int) -> float:
        if step >= min(total, _steps(self.decay_steps or total, self.decay_ratio, total)):
            return self.lr_end
        progress = (step - warmup) / (total - warmup)
        return _between(self.lr_end, self.learning_rate, _cosine(2 * self.num_cycles * progress))


@register
class CosineWithRestartsAndWarmUpLR(WarmUpSchedule):
    """Warm-up, then cosines that each start again from the peak."""

    lr_end: NonNegative = 0.0
    """The lowest rate."""
    num_cycles: Positive = 1.0
    """Number of descents."""
    decay_steps: Count | None = None
    """The step at which the rate drops to `lr_end` and stays. Unset: `total_steps`."""

    def _after_warmup(self, step: int, warmup: int, total: int) -> float:
        if step >= min(total, self.decay_steps or total):
            return self.lr_end
        progress = self.num_cycles * (step - warmup) / (total - warmup)
        return _between(self.lr_end, self.learning_rate, _cosine(progress % 1))


@register
class PolynomialWithWarmUpLR(WarmUpSchedule):
    """Warm-up, then a power law down to `lr_end`."""

    lr_end: NonNegative = 1e-7
    """The last rate."""
    power: Positive = 1.0
    """Exponent of the decay."""
    decay_steps: Count | None = None
    """Steps of decay. Unset: all after the warm-up."""

    def _after_warmup(self, step: int, warmup: int, total: int) -> float:
        remaining = 1 - (step - warmup) / (self.decay_steps or max(1, total - warmup))
        if step > total or remaining <= 0:
            return self.lr_end
        return _between(self.lr_end, self.learning_rate, remaining**self.power)


@register
class WarmUpStableDecayLR(WarmUpSchedule):
    """Warm-up, flat, then a line down to `lr_end`."""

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

    def _after_warmup(self, step: int, warmup: int, total: int) -> float:
        start = _steps(self.decay_start_steps or 0, self.decay_start_ratio, total)
        if step < start:
            return self.learning_rate
        return _between(self.lr_end, self.learning_rate, (total - step) / max(1, total - start))


@register
class ConstantWithCoolDownLR(WarmUpSchedule):
    """Warm-up, flat, a cosine down to `lr_end1`, flat, then `lr_end2`."""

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

    def _after_warmup(self, step: int, warmup: int, total: int) -> float:
        length = _steps(self.decay_steps or total, self.decay_ratio, total)
        elapsed = step - warmup - self.keep_steps
        if elapsed < 0:
            return self.learning_rate
        if elapsed < length:
            return _between(self.lr_end1, self.learning_rate, _cosine(2 * self.num_cycles * elapsed / length))
        if elapsed < length + self.final_steps or self.lr_end2 is None:
            return self.lr_end1
        return self.lr_end2


class AnnealingSchedule(ScheduleSettings, dialect=dialects.ANNEALING_SCHEDULE):
    """What the two cosine annealing schedules share."""

    base_lr: Positive
    """The peak rate."""
    eta_min: NonNegative = 0.0
    """The lowest rate."""

    @property
    def peak(self) -> float:
        return self.base_lr


@register
class CosineAnnealingLR(AnnealingSchedule):
    """A cosine from `base_lr` down to `eta_min`."""

    t_max: Count
    """Steps from the peak to the lowest rate."""

    def rate(self, step: int, total_steps: int) -> float:
        return _between(self.eta_min, self.base_lr, _cosine(min(step / self.t_max, 1)))


@register
class CosineAnnealingWarmRestarts(AnnealingSchedule):
    """Cosine descents that each start again from `base_lr`."""

    t_0: Count
    """Steps of the first descent."""
    t_mult: Count = 1
    """Each descent is this many times as long as the one before."""

    def rate(self, step: int, total_steps: int) -> float:
        period = self.t_0
        while self.t_mult > 1 and step >= period:
            step, period = step - period, period * self.t_mult
        return _between(self.eta_min, self.base_lr, _cosine(step % period / period))


class DragonSchedule(ScheduleSettings, dialect=dialects.DRAGON_SCHEDULE):
    """What burn_dragon's schedules share. A warm-up's first step already has a rate above 0."""

    learning_rate: Positive
    """The peak rate."""
    total_steps: OptionalCount = None
    """Length of the schedule. Unset or -1: the run's."""

    def rate(self, step: int, total_steps: int) -> float:
        return self._rate(step, self.total_steps or total_steps)

    def _rate(self, step: int, total: int) -> float:
        return self.learning_rate


@register(name="constant")
class ConstantSchedule(DragonSchedule):
    """Flat."""

    def unused(self) -> Iterator[str]:
        yield "total_steps"


@register(name="bitnet")
class BitNetSchedule(DragonSchedule):
    """Warm-up for a twentieth of the steps (at most 375), flat to the middle, then a line down to two thirds."""

    def _rate(self, step: int, total: int) -> float:
        peak, warmup = self.learning_rate, min(math.ceil(total / 20), 375)
        return peak * (step + 1) / warmup if step < warmup else ramp(peak, 2 * peak / 3, step, total // 2, total - 1)


@register(name="cosine")
class CosineSchedule(DragonSchedule):
    """Warm-up, then a cosine down to `min_lr`."""

    min_lr: NonNegative = 0.0
    """The last rate."""
    warmup_steps: Natural = 0
    """Steps of linear warm-up."""

    @model_validator(mode="after")
    def _check_floor(self) -> "CosineSchedule":
        if self.min_lr > self.learning_rate:
            raise BadKey("min_lr", f"is {self.min_lr}, above learning_rate ({self.learning_rate})")
        return self

    def _rate(self, step: int, total: int) -> float:
        warmup = min(self.warmup_steps, total)
        if step < warmup:
            return self.learning_rate * (step + 1) / warmup
        return _between(self.min_lr, self.learning_rate, _cosine(min((step - warmup) / max(total - warmup, 1), 1)))


@register(name="linear")
class LinearSchedule(DragonSchedule):
    """A line to `final_lr`."""

    final_lr: NonNegative
    """The last rate."""

    def _rate(self, step: int, total: int) -> float:
        return ramp(self.learning_rate, self.final_lr, step, 0, total)


@register(name="exponential")
class ExponentialSchedule(DragonSchedule):
    """Each step's rate is `gamma` times the one before."""

    gamma: Annotated[float, Field(gt=0, le=1)]
    """The factor."""

    def _rate(self, step: int, total: int) -> float:
        return self.learning_rate * self.gamma ** min(step, total)


@register(name="step")
class StepSchedule(DragonSchedule):
    """The rate is multiplied by `gamma` every `step_size` steps."""

    gamma: Positive = 0.1
    """The factor."""
    step_size: Count | None = None
    """Steps at each rate. Unset: `total_steps`."""

    def _rate(self, step: int, total: int) -> float:
        return self.learning_rate * self.gamma ** (min(step, total) // (self.step_size or total))


@register(name="noam")
class NoamSchedule(DragonSchedule):
    """Linear warm-up, then the inverse square root of the step. `learning_rate` is a factor here, not the peak."""

    warmup_steps: Count | None = None
    """Steps of warm-up. Unset: `total_steps`."""
    model_size: Count | None = None
    """The rate is divided by its square root. Unset: the model's width."""

    def _rate(self, step: int, total: int) -> float:
        assert self.model_size
        number, warmup = min(step, total) + 1, self.warmup_steps or total
        return self.learning_rate * min(number**-0.5, number * warmup**-1.5) / math.sqrt(self.model_size)


def default_schedule(optimizer: OptimizerSettings) -> ScheduleSettings:
    """For a file without `lr_schedule`."""
    section = ConstantWarmUpLR if optimizer.schedule_mode == "bdh_reference" else BitNetSchedule
    return section.model_validate({"learning_rate": optimizer.learning_rate})


def ramp(first: float, last: float, step: int, start: int, end: int) -> float:
    """`first` up to step `start`, `last` from step `end`, and a line between."""
    return first if step <= start else _between(first, last, (step - start) / max(1, end - start))


def _steps(count: int, ratio: float | None, total: int) -> int:
    return count if ratio is None else int(total * ratio)


def _between(low: float, high: float, share: float) -> float:
    return high if share >= 1 else low + (high - low) * max(share, 0)


def _cosine(half_periods: float) -> float:
    return (1 + math.cos(math.pi * half_periods)) / 2
