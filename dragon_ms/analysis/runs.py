"""What a run folder says about its run, read without disturbing one that is in progress."""

import json
import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dragon_ms.checkpoint import StoredModel, open_model
from dragon_ms.config.loader.yaml_file import read_yaml
from dragon_ms.errors import CheckpointError
from dragon_ms.files import expand_home
from dragon_ms.model.weights import parameter_count
from dragon_ms.run_folder.metrics import read_metrics
from dragon_ms.run_folder.paths import CONFIG_FILE, MANIFEST_FILE, METRICS_FILE

_FIGURES = ("loss", "lr", "grad_norm", "step_seconds", "density_x", "density_y")
_ALWAYS_DIFFERENT = ("output_dir",)


class Curve(NamedTuple):
    """A figure at the steps where it was finite."""

    steps: np.ndarray
    values: np.ndarray


@dataclass
class Run:
    """A run folder, or a lone checkpoint or export, which has settings but no curves."""

    name: str
    path: Path
    settings: dict[str, Any] = field(default_factory=dict)
    """By dotted key."""
    curves: dict[str, Curve] = field(default_factory=dict)
    """Such as `train.loss` and `valid.loss`."""
    step: int | None = None
    skipped_steps: int = 0
    tokens_a_step: int | None = None
    device: str | None = None
    """The accelerator that the speed was measured on."""
    parameters: int | None = None
    no_model: str | None = None
    """Why there are no weights to look into."""


def read_runs(paths: Sequence[Path]) -> list[Run]:
    """Each run is named after its folder, or by its whole path where folders share a name."""
    unique = list({expand_home(path).resolve(): path for path in paths}.items())
    names = Counter(folder.name for folder, _ in unique)
    return [_read_run(folder.name if names[folder.name] == 1 else str(path), path) for folder, path in unique]


def differing_settings(runs: Sequence[Run]) -> dict[str, list[str | None]]:
    """Each run's value, or None where it lacks the key. An export is compared only in the sections that it has."""
    sections = [{_section(key) for key in run.settings} if not run.curves else None for run in runs]
    table = {}
    for key in dict.fromkeys(key for run in runs for key in run.settings if key not in _ALWAYS_DIFFERENT):
        values = [_spell(run.settings[key]) if key in run.settings else None for run in runs]
        compared = {value for value, own in zip(values, sections, strict=True) if own is None or _section(key) in own}
        if len(compared) > 1:
            table[key] = values
    return table


def _read_run(name: str, path: Path) -> Run:
    run = Run(name, expand_home(path))
    is_run_folder = any((run.path / file).is_file() for file in (CONFIG_FILE, METRICS_FILE))
    try:
        _add_model(run, open_model(run.path))
    except CheckpointError as error:
        if not is_run_folder:
            raise
        run.no_model = str(error)
    if (run.path / CONFIG_FILE).is_file():
        run.settings = dict(_flatten(read_yaml(run.path / CONFIG_FILE).values))
    if is_run_folder:
        _add_metrics(run)
    return run


def _add_model(run: Run, stored: StoredModel) -> None:
    run.step, run.parameters = stored.step, parameter_count(stored.settings)
    run.settings = dict(_flatten(stored.settings.to_mapping(), "model.model_config"))


def _add_metrics(run: Run) -> None:
    points: dict[str, array] = defaultdict(lambda: array("d"))  # steps and values in turn; a run may have millions
    for record in read_metrics(run.path):
        run.step = max(run.step or 0, record["step"])
        run.skipped_steps += record.get("skipped") is True
        for figure in _FIGURES:
            if isinstance(value := record.get(figure), int | float) and math.isfinite(value):
                points[f"{record.get('split')}.{figure}"].extend((record["step"], value))
    run.curves = {name: Curve(*np.array(values).reshape(-1, 2).T) for name, values in points.items()}
    _add_manifest(run)
    if run.tokens_a_step and (seconds := run.curves.get("train.step_seconds")) and seconds.values.min() > 0:
        run.curves["train.speed"] = Curve(seconds.steps, run.tokens_a_step / seconds.values)


def _add_manifest(run: Run) -> None:
    with suppress(OSError, ValueError, LookupError, TypeError):  # the other figures are still worth seeing
        manifest = json.loads((run.path / MANIFEST_FILE).read_bytes())
        rows = int(manifest["training_effective_batch_size"]) * int(manifest["parallel_spec"]["data_parallel_size"])
        run.tokens_a_step = rows * int(manifest["block_size"])
        run.device = f"{manifest['device']['chip']}, {manifest['device']['software']}"


def _flatten(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, list) and value and all(isinstance(item, Mapping) and "type" in item for item in value):
        value = {item["type"]: {**item, "type": None} for item in value}
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _flatten(inner, f"{key}.{name}" if key else str(name))
    elif value not in (None, []):
        yield key, value


def _section(key: str) -> str:
    return key.partition(".")[0]


def _spell(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
