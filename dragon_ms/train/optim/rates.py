"""All that is scheduled in an update, as a pure function of the step: rate, weight decay, and each module's factor."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import get_args

from dragon_ms.config import Config
from dragon_ms.config.model.specs import ENDS, Module
from dragon_ms.config.training.rate_scales import ModuleScale
from dragon_ms.config.training.schedules import NoamSchedule, ScheduleSettings, ramp
from dragon_ms.config.training.transfer import InitTransfer
from dragon_ms.errors import ConfigError
from dragon_ms.model.weights import weight_specs


@dataclass(frozen=True)
class Rates:
    lr: float
    weight_decay: float
    factors: Mapping[Module, float] = field(default_factory=dict)

    def factor(self, group: Module) -> float:
        """On the learning rate of this group's weights."""
        return self.factors.get(group, 1.0)


def rates_at(config: Config, step: int, run_steps: int, transfer: InitTransfer | None = None) -> Rates:
    """For the update that follows `step` earlier ones. A resumed run passes the `transfer` that it began with."""
    optimizer, training = config.optimizer, config.training
    factors = {scale.target: _scheduled(scale, step, run_steps) for scale in training.module_lr_scales}
    for module, factor in _backbone_factors(transfer or training.init_transfer, step).items():
        factors[module] = factors.get(module, 1.0) * factor
    decay = ramp(optimizer.weight_decay, optimizer.last_weight_decay, step, run_steps // 2, run_steps - 1)
    return Rates(_schedule(config).rate(step, run_steps), decay, factors)


def follows_run_length(config: Config, before: int, after: int, done: int) -> bool:
    """Whether changing the run's length from `before` to `after` steps changes the next rates or the last."""
    steps = (done, min(before, after) - 1)
    return any(rates_at(config, step, before) != rates_at(config, step, after) for step in steps)


def check_scales(config: Config) -> None:
    specs = weight_specs(config.training_model_settings)
    present = sorted({spec.group for spec in specs.values() if spec.trainable})
    for scale in config.training.module_lr_scales:
        if scale.target not in present:
            raise ConfigError(
                f"training.module_lr_scales names {scale.target}, which has no weights in this model. "
                f"Its modules are {', '.join(present)}."
            )


def _schedule(config: Config) -> ScheduleSettings:
    schedule = config.lr_schedule
    if isinstance(schedule, NoamSchedule) and not schedule.model_size:
        return schedule.replace(model_size=config.model_settings.n_embd)
    return schedule


def _scheduled(scale: ModuleScale, step: int, run_steps: int) -> float:
    if scale.schedule is None:
        return scale.scale
    shares = scale.schedule.start_fraction, scale.schedule.end_fraction
    start, end = (math.floor((run_steps - 1) * share + 0.5) for share in shares)
    return ramp(scale.scale, scale.schedule.final_scale, step, start, end)


def _backbone_factors(transfer: InitTransfer, step: int) -> dict[Module, float]:
    if transfer.backbone_grad_scale is None or step >= (transfer.backbone_grad_scale_steps or 0):
        return {}
    fresh = {"shared_lowrank_decoder": transfer.preserve_fresh_decoder, "normalization": transfer.preserve_fresh_norm}
    slowed = (module for module in get_args(Module) if module not in ENDS and not fresh.get(module))
    return dict.fromkeys(slowed, transfer.backbone_grad_scale)
