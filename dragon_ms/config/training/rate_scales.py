"""`training.module_lr_scales`: a factor on the learning rate of one part of the model."""

from pydantic import model_validator

from dragon_ms.config.loader.section import BadKey, Fraction, Positive, Section
from dragon_ms.config.model.specs import Module


class ScaleSchedule(Section):
    """Moves a factor along a line, from `scale` to `final_scale`."""

    final_scale: Positive
    """The last factor."""
    start_fraction: Fraction = 0.0
    """The share of the run after which the factor starts to move."""
    end_fraction: Fraction = 1.0
    """The share of the run at which it arrives."""

    @model_validator(mode="after")
    def _check_order(self) -> "ScaleSchedule":
        if self.end_fraction < self.start_fraction:
            raise BadKey("end_fraction", f"is {self.end_fraction}, before start_fraction ({self.start_fraction})")
        return self


class ModuleScale(Section):
    """A factor on one module's learning rate."""

    target: Module
    """The module."""
    scale: Positive
    """The factor."""
    schedule: ScaleSchedule | None = None
    """Unset: the factor is constant."""
