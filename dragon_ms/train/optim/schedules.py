"""Learning-rate schedules as pure functions of the step, which they count from 0.

The rates are MindFormers' and burn_dragon's own, except that none goes negative or rises again: past the end of its
decay a schedule holds.
"""

import math
from collections.abc import Callable
from typing import Any

from dragon_ms.config.training import schedules as kinds
from dragon_ms.config.training.schedules import Schedule, WarmUpSchedule


def learning_rate(schedule: Schedule, step: int, run_steps: int) -> float:
    """The rate of the update that follows `step` earlier ones, in a run of `run_steps`."""
    if isinstance(schedule, kinds.CosineAnnealingLR):
        return _between(schedule.eta_min, schedule.base_lr, _cosine(min(step / schedule.t_max, 1)))
    if isinstance(schedule, kinds.CosineAnnealingWarmRestarts):
        return _between(schedule.eta_min, schedule.base_lr, _cosine(_progress_in_period(schedule, step)))
    total = schedule.total_steps or run_steps
    if isinstance(schedule, kinds.DragonSchedule):
        return _DRAGON[schedule.type](schedule, step, total)
    warmup = _steps(schedule.warmup_steps, schedule.warmup_ratio, total)
    if step < warmup:
        return _between(schedule.warmup_lr_init, schedule.learning_rate, step / warmup)
    return _AFTER_WARMUP[type(schedule)](schedule, step, warmup, total)


def ramp(first: float, last: float, step: int, start: int, end: int) -> float:
    """`first` up to step `start`, `last` from step `end`, and a line between."""
    return first if step <= start else _between(first, last, (step - start) / max(1, end - start))


def _steps(count: int, ratio: float | None, total: int) -> int:
    return count if ratio is None else int(total * ratio)


def _between(low: float, high: float, share: float) -> float:
    return high if share >= 1 else low + (high - low) * max(share, 0)


def _cosine(half_periods: float) -> float:
    return (1 + math.cos(math.pi * half_periods)) / 2


def _progress_in_period(schedule: kinds.CosineAnnealingWarmRestarts, step: int) -> float:
    period = schedule.t_0
    while schedule.t_mult > 1 and step >= period:
        step, period = step - period, period * schedule.t_mult
    return step % period / period


def _constant(schedule: kinds.ConstantWarmUpLR, step: int, warmup: int, total: int) -> float:
    return schedule.learning_rate


def _linear(schedule: kinds.LinearWithWarmUpLR, step: int, warmup: int, total: int) -> float:
    return _between(0.0, schedule.learning_rate, (total - step) / max(1, total - warmup))


def _cosine_decay(schedule: kinds.CosineWithWarmUpLR, step: int, warmup: int, total: int) -> float:
    if step >= min(total, _steps(schedule.decay_steps or total, schedule.decay_ratio, total)):
        return schedule.lr_end
    progress = (step - warmup) / (total - warmup)
    return _between(schedule.lr_end, schedule.learning_rate, _cosine(2 * schedule.num_cycles * progress))


def _cosine_restarts(schedule: kinds.CosineWithRestartsAndWarmUpLR, step: int, warmup: int, total: int) -> float:
    if step >= min(total, schedule.decay_steps or total):
        return schedule.lr_end
    progress = schedule.num_cycles * (step - warmup) / (total - warmup)
    return _between(schedule.lr_end, schedule.learning_rate, _cosine(progress % 1))


def _polynomial(schedule: kinds.PolynomialWithWarmUpLR, step: int, warmup: int, total: int) -> float:
    remaining = 1 - (step - warmup) / (schedule.decay_steps or max(1, total - warmup))
    if step > total or remaining <= 0:
        return schedule.lr_end
    return _between(schedule.lr_end, schedule.learning_rate, remaining**schedule.power)


def _stable_decay(schedule: kinds.WarmUpStableDecayLR, step: int, warmup: int, total: int) -> float:
    start = _steps(schedule.decay_start_steps or 0, schedule.decay_start_ratio, total)
    if step < start:
        return schedule.learning_rate
    return _between(schedule.lr_end, schedule.learning_rate, (total - step) / max(1, total - start))


def _cool_down(schedule: kinds.ConstantWithCoolDownLR, step: int, warmup: int, total: int) -> float:
    length = _steps(schedule.decay_steps or total, schedule.decay_ratio, total)
    elapsed = step - warmup - schedule.keep_steps
    if elapsed < 0:
        return schedule.learning_rate
    if elapsed < length:
        return _between(schedule.lr_end1, schedule.learning_rate, _cosine(2 * schedule.num_cycles * elapsed / length))
    if elapsed < length + schedule.final_steps or schedule.lr_end2 is None:
        return schedule.lr_end1
    return schedule.lr_end2


_AFTER_WARMUP: dict[type[WarmUpSchedule], Callable[[Any, int, int, int], float]] = {
    kinds.ConstantWarmUpLR: _constant,
    kinds.LinearWithWarmUpLR: _linear,
    kinds.CosineWithWarmUpLR: _cosine_decay,
    kinds.CosineWithRestartsAndWarmUpLR: _cosine_restarts,
    kinds.PolynomialWithWarmUpLR: _polynomial,
    kinds.WarmUpStableDecayLR: _stable_decay,
    kinds.ConstantWithCoolDownLR: _cool_down,
}


def _bitnet(schedule: kinds.BitNetSchedule, step: int, total: int) -> float:
    peak, warmup = schedule.learning_rate, min(math.ceil(total / 20), 375)
    return peak * (step + 1) / warmup if step < warmup else ramp(peak, 2 * peak / 3, step, total // 2, total - 1)


def _dragon_cosine(schedule: kinds.CosineSchedule, step: int, total: int) -> float:
    warmup = min(schedule.warmup_steps, total)
    if step < warmup:
        return schedule.learning_rate * (step + 1) / warmup
    return _between(schedule.min_lr, schedule.learning_rate, _cosine(min((step - warmup) / max(total - warmup, 1), 1)))


def _noam(schedule: kinds.NoamSchedule, step: int, total: int) -> float:
    assert schedule.model_size
    number, warmup = min(step, total) + 1, schedule.warmup_steps or total
    return schedule.learning_rate * min(number**-0.5, number * warmup**-1.5) / math.sqrt(schedule.model_size)


_DRAGON: dict[str, Callable[[Any, int, int], float]] = {
    "constant": lambda schedule, step, total: schedule.learning_rate,
    "bitnet": _bitnet,
    "cosine": _dragon_cosine,
    "linear": lambda schedule, step, total: ramp(schedule.learning_rate, schedule.final_lr, step, 0, total),
    "exponential": lambda schedule, step, total: schedule.learning_rate * schedule.gamma ** min(step, total),
    "step": lambda schedule, step, total: (
        schedule.learning_rate * schedule.gamma ** (min(step, total) // (schedule.step_size or total))
    ),
    "noam": _noam,
}
