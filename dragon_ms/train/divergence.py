"""Whether training is going well, so that the last checkpoint before it went wrong can be kept."""

import math
from dataclasses import dataclass

_RISE = 0.5  # nats a token. A false alarm only keeps one more checkpoint for a while.
_SMOOTHING = 0.1


@dataclass
class DivergenceWatch:
    """A step is sound if it updated the weights, and its loss is near the lowest that the running mean has been."""

    sound_step: int = 0
    """The last that was."""
    mean: float | None = None
    lowest: float | None = None

    def observe(self, step: int, loss: float, skipped: bool) -> None:
        if skipped or not math.isfinite(loss):
            return
        self.mean = loss if self.mean is None else self.mean + _SMOOTHING * (loss - self.mean)
        self.lowest = self.mean if self.lowest is None else min(self.lowest, self.mean)
        if max(loss, self.mean) <= self.lowest + _RISE:
            self.sound_step = step
