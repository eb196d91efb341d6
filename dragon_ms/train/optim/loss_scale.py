"""Loss scaling, kept on the host: the scale is a factor on the loss weights, and the step divides by their sum."""

from dragon_ms.config.training.optimization import LossScale


class LossScaler:
    """A dynamic scale falls after an overflow, though not below 1, and rises after a window without one."""

    def __init__(self, settings: LossScale) -> None:
        self._settings = settings
        self.value = settings.loss_scale_value
        self.clean_steps = 0

    def update(self, overflowed: bool) -> None:
        if not self._settings.dynamic:
            return
        self.clean_steps = 0 if overflowed else self.clean_steps + 1
        if overflowed:
            self.value = max(self.value / self._settings.scale_factor, 1.0)
        elif self.clean_steps >= self._settings.scale_window:
            self.value, self.clean_steps = self.value * self._settings.scale_factor, 0

    def restore(self, value: float, clean_steps: int) -> None:
        if self._settings.dynamic:
            self.value, self.clean_steps = value, clean_steps
