"""What the loop tells its observers, and the two that keep its figures: metrics.jsonl and TensorBoard."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from dragon_ms.config.training.callbacks import CallbackSettings
from dragon_ms.run_folder.metrics import MetricsFile


@dataclass(frozen=True)
class StepRecord:
    step: int  # from 1
    loss: float
    lr: float
    grad_norm: float
    step_seconds: float  # wall time, the wait for data included
    batch_hash: str
    skipped: bool
    loss_scale: float
    density_x: float | None
    density_y: float | None
    figures: Mapping[str, float]  # of the run's extensions


class Callback:
    part_settings = CallbackSettings

    def before_step(self, step: int) -> None: ...

    def after_step(self, record: StepRecord) -> None: ...

    def after_validation(self, step: int, loss: float) -> None: ...

    def before_save(self) -> None: ...

    def close(self) -> None: ...


class Metrics(Callback):
    def __init__(self, folder: Path, done: int) -> None:
        self._file = MetricsFile(folder, done)

    def after_step(self, record: StepRecord) -> None:
        own = {key: value for key, value in vars(record).items() if key != "figures"}
        self._file.write({"step": record.step, "split": "train", **own, **record.figures})

    def after_validation(self, step: int, loss: float) -> None:
        self._file.write({"step": step, "split": "valid", "loss": loss})

    def before_save(self) -> None:
        self._file.sync()  # a checkpoint that survives a power cut finds all of its metrics

    def close(self) -> None:
        self._file.close()


class TensorBoard(Callback):
    """Uses MindFormers' tags.

    A failed write would end the library's thread, and then block the loop on its queue. So the loop does the flushing.
    """

    def __init__(self, folder: Path, done: int, tokens_per_step: int) -> None:
        from tensorboardX import SummaryWriter

        self._tokens_per_step = tokens_per_step
        self._writer = SummaryWriter(
            str(folder.absolute()),
            purge_step=done + 1,
            max_queue=1000,
            flush_secs=10**6,
            filename_suffix=f".{done + 1}",
        )

    def after_step(self, record: StepRecord) -> None:
        scalars = {
            "loss": record.loss,
            "learning-rate": record.lr,
            "grad-norm": record.grad_norm,
            "loss-scale": record.loss_scale,
            "iteration-time": 1000 * record.step_seconds,
            "tokens-per-second": self._tokens_per_step / record.step_seconds,
            "density/x": record.density_x,
            "density/y": record.density_y,
            **record.figures,
        }
        self._write_scalars(record.step, scalars)

    def after_validation(self, step: int, loss: float) -> None:
        self._write_scalars(step, {"validation-loss": loss})

    def close(self) -> None:
        try:
            self._writer.close()
        except OSError:  # reported already. Left open, the writer would fail again as Python exits
            events = self._writer.file_writer.event_writer
            events._worker.stop()
            events._closed = True

    def _write_scalars(self, step: int, scalars: dict[str, float | None]) -> None:
        for tag, value in scalars.items():
            if value is not None and math.isfinite(value):
                self._writer.add_scalar(tag, value, step)
        self._writer.flush()
