"""The runs' figures over their steps, and each run in a few numbers."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dragon_ms.analysis.page.charts import COLOURS, LIMIT, Chart, Line, Scale, short
from dragon_ms.analysis.runs import Curve, Run

_MOST_POINTS = 120
_MOST_DOTS = 24


class _Figure(NamedTuple):
    curve: str
    title: str
    scale: Scale
    is_share: bool = False


_FIGURES = (
    _Figure("train.loss", "Training loss", "auto"),
    _Figure("valid.loss", "Validation loss", "auto"),
    _Figure("train.lr", "Learning rate", "from zero"),
    _Figure("train.grad_norm", "Gradient norm", "log"),
    _Figure("train.speed", "Tokens a second", "from zero"),
    _Figure("train.density_x", "Density of x", "from zero", is_share=True),
    _Figure("train.density_y", "Density of y", "from zero", is_share=True),
)


def charts_of(runs: Sequence[Run]) -> list[Chart]:
    charts = []
    for name, title, scale, is_share in _FIGURES:
        labels = [f"{run.name} on {run.device}" if run.device and name == "train.speed" else run.name for run in runs]
        lines = [_line(labels[i], i % COLOURS, run.curves[name]) for i, run in enumerate(runs) if name in run.curves]
        if lines:
            charts.append(Chart(title, lines, scale, is_share=is_share))
    return charts


def summary_of(run: Run) -> dict[str, str | None]:
    """By the heading of its column."""
    loss, valid, speed = (run.curves.get(name) for name in ("train.loss", "valid.loss", "train.speed"))
    planned = run.settings.get("runner_config.max_steps")
    of_planned = f" of {planned:,}" if isinstance(planned, int) and planned > (run.step or 0) else ""
    return {
        "Parameters": short(run.parameters) if run.parameters else None,
        "Steps": None if run.step is None else f"{run.step:,}{of_planned}",
        "Skipped": f"{run.skipped_steps:,}" if run.skipped_steps else None,
        "Tokens": short(run.step * run.tokens_a_step) if run.step and run.tokens_a_step else None,
        "Last loss": loss and f"{loss.values[-1]:#.4g}",
        "Best validation loss": valid and f"{valid.values.min():#.4g} at {valid.steps[valid.values.argmin()]:,.0f}",
        "Median tokens a second": speed and f"{np.median(speed.values):,.0f}",
        "Device": run.device,
    }


def _line(label: str, colour: int, curve: Curve) -> Line:
    """A long curve becomes the means of equal stretches, in a band that keeps every spike."""
    steps, values = curve
    values = values.clip(-LIMIT, LIMIT)
    if len(steps) <= _MOST_POINTS:
        return Line(label, colour, steps, values, dots=len(steps) <= _MOST_DOTS)
    starts = np.arange(0, len(steps), math.ceil(len(steps) / _MOST_POINTS))
    counts = np.diff(starts, append=len(steps))
    band = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
    return Line(label, colour, steps[starts + counts - 1], np.add.reduceat(values, starts) / counts, band)
