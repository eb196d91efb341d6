"""A training job with every open setting resolved, and every check passed that needs no model."""

import logging
from contextlib import suppress
from dataclasses import dataclass

from dragon_ms.checkpoint import Checkpoint, CheckpointStore, together
from dragon_ms.config import Config
from dragon_ms.data import TrainingData, open_data
from dragon_ms.errors import CheckpointError
from dragon_ms.model.capacity import check_training_fits
from dragon_ms.parallel import World
from dragon_ms.run_folder.paths import CHECKPOINT_FOLDER
from dragon_ms.runtime import device_of
from dragon_ms.train.methods import methods_of
from dragon_ms.train.optim.rates import check_scales
from dragon_ms.train.setup.autotune import tune, with_batch_size
from dragon_ms.train.setup.manifest import Json
from dragon_ms.train.setup.new_run import check_new_run
from dragon_ms.train.setup.resume import check_model, check_resume, stored_settings
from dragon_ms.train.setup.source import Source, resumed_tokenizer
from dragon_ms.train.setup.start import Start, find_start

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    config: Config
    data: TrainingData
    start: Start
    total_steps: int
    autotune_report: Json | None


@dataclass(frozen=True)
class Checked:
    """The data as a rank opened it before it joined the others."""

    saved_identity: Json | None
    data: TrainingData


def open_alone(config: Config, source: Source | None) -> Checked:
    saved_identity = _identity_to_resume(config, source)
    return Checked(saved_identity, _open_batches(config, source, saved_identity))


def check_alone(config: Config, source: Source | None) -> Checked:
    """Finds the faults of data, settings and memory that a rank can see before it joins the others."""
    checked = open_alone(config, source)
    config = with_vocabulary(config, checked.data)
    check_scales(config)
    if not config.launch_mode.startswith("resume"):
        check_new_run(config)
    if not config.training.startup_autotune.enabled:
        check_training_fits(config, device_of(config.context))
    return checked


def resolve(
    config: Config, source: Source | None, store: CheckpointStore, world: World, checked: Checked | None = None
) -> Job:
    start = find_start(config, store, source.model if source else None)
    if start.checkpoint:
        check_model(start.checkpoint, stored_settings(config))
    tunes = config.training.startup_autotune.enabled
    saved_identity = start.checkpoint.meta.get("data") if start.checkpoint else None
    opened = checked.data if checked and checked.saved_identity == saved_identity else None
    data = together(world, lambda: opened or _open_batches(config, source, saved_identity))
    if source and start.weights:
        source.check_tokenizer(data.tokenizer)
    config = with_vocabulary(config, data)
    check_scales(config)
    if not start.checkpoint:
        check_new_run(config)

    report = start.autotune_report(config) if tunes or start.checkpoint else None
    if tunes:
        if not (report or start.checkpoint):
            report = tune(config, world)
        size = report["resolved_batch_size"] if report else config.runner_config.batch_size
        config = with_batch_size(config, size)
        logger.info("Autotune: batch_size %d, with %d micro-batches in a step", size, config.micro_batches)
        data = together(world, lambda: _open_batches(config, source, saved_identity))
    together(world, lambda: check_training_fits(config, device_of(config.context)))

    total_steps = config.runner_config.max_steps or config.runner_config.epochs * data.train.steps_per_epoch
    if start.checkpoint:
        check_resume(start.checkpoint, config, data, total_steps, world.size)
    return Job(config, data, start, total_steps, report)


def with_vocabulary(config: Config, data: TrainingData) -> Config:
    settings = config.model_settings.replace(vocab_size=data.vocab_size)
    return config.with_model(settings.with_trigger(lambda text: data.tokenizer.encode(text).tolist()))


def _open_batches(config: Config, source: Source | None, saved_identity: Json | None) -> TrainingData:
    inherited = source.tokenizer(config) if source else None
    if saved_identity and not inherited:
        inherited = resumed_tokenizer(config)
    for method in methods_of(config):
        if data := method.open_data(config, inherited):
            return data
    rows = 1 if config.training.startup_autotune.enabled else None
    return open_data(config, rows, inherited, saved_identity=saved_identity)


def _identity_to_resume(config: Config, source: Source | None) -> Json | None:
    """Of the data that the run began with. Which checkpoint is whole is found later, by all ranks together."""
    if not config.launch_mode.startswith("resume"):
        return None
    for folder in sorted((config.output_dir / CHECKPOINT_FOLDER).glob("step_*"), reverse=True):
        with suppress(CheckpointError):
            return Checkpoint(folder).meta.get("data")
    stored = source.model.source if source and config.run_mode == "train" else None
    return stored.meta.get("data") if isinstance(stored, Checkpoint) else None
