"""How a run shows its progress: MindFormers' log line, and a bar on a terminal."""

import logging
import math
import statistics
from collections import deque
from datetime import timedelta

from dragon_ms.train.callbacks.base import Callback, StepRecord
from dragon_ms.train.callbacks.speed import Workload

logger = logging.getLogger(__name__)
_BAR_WIDTH = 50


class Pace:
    """The median of the latest steps' seconds, which compiling the first step does not sway."""

    def __init__(self, total_steps: int) -> None:
        self._total_steps = total_steps
        self._seconds: deque[float] = deque(maxlen=25)

    def time_left(self, record: StepRecord) -> timedelta:
        self._seconds.append(record.step_seconds)
        return timedelta(seconds=round((self._total_steps - record.step) * statistics.median_low(self._seconds)))


class LogLine(Callback):
    """MindFormers' two lines, on the first step, the last, and every `interval` steps."""

    def __init__(self, total_steps: int, epoch_steps: int, workload: Workload, interval: int, level: int) -> None:
        self._total_steps, self._epoch_steps = total_steps, min(epoch_steps, total_steps)
        self._workload, self._interval, self._level = workload, interval, level
        self._pace, self._has_logged = Pace(total_steps), False
        self._loss_sum, self._loss_count = 0.0, 0

    def after_step(self, record: StepRecord) -> None:
        epochs_done, steps_done = divmod(record.step - 1, self._epoch_steps)
        if steps_done == 0:
            self._loss_sum, self._loss_count = 0.0, 0
        if math.isfinite(record.loss):
            self._loss_sum, self._loss_count = self._loss_sum + record.loss, self._loss_count + 1
        time_left = self._pace.time_left(record)
        if self._has_logged and record.step % self._interval and record.step < self._total_steps:
            return
        self._has_logged = True
        epochs, share = math.ceil(self._total_steps / self._epoch_steps), record.step / self._total_steps
        place = f"Epoch:[{epochs_done + 1:3d}/{epochs:3d}], step:[{steps_done + 1:5d}/{self._epoch_steps:5d}]"
        bar = ("█" * int(_BAR_WIDTH * share)).ljust(_BAR_WIDTH)
        samples = self._workload.samples / record.step_seconds
        logger.log(self._level, f"{{ {place}, {', '.join(self._figures(record))}")
        logger.log(self._level, f"  {100 * share:4.1f}% |{bar}| {samples:.5f} samples/s/p  {time_left} }}")

    def _figures(self, record: StepRecord) -> list[str]:
        seconds, work = record.step_seconds, self._workload
        mean_loss = self._loss_sum / self._loss_count if self._loss_count else math.nan
        utilisation = work.utilisation(seconds)
        return [
            f"loss:[{record.loss:5.6f}/{mean_loss:5.6f}]",
            f"per_step_time: {int(1000 * seconds)}ms",
            f"lr: {record.lr:.7g}",
            f"overflow cond: {record.skipped}",
            f"loss_scale: {record.loss_scale}",
            f"global_norm: [{record.grad_norm:.7g}]",
            f"train_throughput_per_npu: {work.flops / seconds / 1e12:.3f}T",
            f"tokens/s/p: {work.tokens / seconds:.1f}",
            *([] if utilisation is None else [f"mfu: {utilisation:.1%}"]),
            *(f"{name}: {value:.4g}" for name, value in record.figures.items()),
            *([f"device: [{work.device}]"] if work.device else []),
        ]


class ProgressBar(Callback):
    def __init__(self, total_steps: int, done: int, workload: Workload) -> None:
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

        self._workload, self._pace = workload, Pace(total_steps)
        columns = (MofNCompleteColumn(), BarColumn(bar_width=None), TextColumn("{task.description}"))
        self._progress = Progress(*columns, auto_refresh=False)
        self._task = self._progress.add_task("compiling", total=total_steps, completed=done)
        self._progress.start()

    def after_step(self, record: StepRecord) -> None:
        seconds = record.step_seconds
        utilisation = self._workload.utilisation(seconds)
        figures = (
            f"loss {record.loss:.4f}",
            *(f"{name.replace('_', ' ')} {value:.3g}" for name, value in record.figures.items() if "reward" in name),
            f"{self._workload.tokens / seconds:,.0f} tokens/s",
            *([] if utilisation is None else [f"MFU {utilisation:.0%}"]),
            *([f"on {self._workload.device}"] if self._workload.device else []),
            f"{self._pace.time_left(record)} left",
        )
        self._progress.update(self._task, completed=record.step, description="  ".join(figures), refresh=True)

    def close(self) -> None:
        self._progress.stop()
