"""A training job with every open setting resolved, and every check passed that needs no model."""

import logging
from dataclasses import dataclass

from dragon_ms.checkpoint import CheckpointStore, together
from dragon_ms.config import Config
from dragon_ms.data import TrainingData, open_data
from dragon_ms.model.capacity import check_training_fits
from dragon_ms.parallel import World
from dragon_ms.train.autotune import tune, with_batch_size
from dragon_ms.train.gdpo.prompts import open_prompts
from dragon_ms.train.manifest import Json
from dragon_ms.train.rates import check_scales
from dragon_ms.train.resume import check_model, check_resume, stored_settings
from dragon_ms.train.source import Source
from dragon_ms.train.start import Start, find_start

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    config: Config
    data: TrainingData
    start: Start
    total_steps: int
    autotune_report: Json | None


def resolve(config: Config, source: Source | None, store: CheckpointStore, world: World) -> Job:
    start = find_start(config, store, source.model if source else None)
    if start.checkpoint:
        check_model(start.checkpoint, stored_settings(config))
    inherited, tunes = source.tokenizer(config) if source else None, config.training.startup_autotune.enabled
    saved_identity = start.checkpoint.meta.get("data") if start.checkpoint else None

    def open_batches(config: Config, rows: int | None = None) -> TrainingData:
        if config.training.gdpo.enabled:
            return together(world, lambda: open_prompts(config, inherited))
        return together(world, lambda: open_data(config, rows, inherited, saved_identity=saved_identity))

    data = open_batches(config, 1 if tunes else None)
    if source and start.weights:
        source.check_tokenizer(data.tokenizer)
    settings = config.model_settings.replace(vocab_size=data.vocab_size)
    config = config.with_model(settings.with_trigger(lambda text: data.tokenizer.encode(text).tolist()))
    check_scales(config)

    report = start.autotune_report(config) if tunes or start.checkpoint else None
    if tunes:
        if not (report or start.checkpoint):
            report = tune(config, world)
        size = report["resolved_batch_size"] if report else config.runner_config.batch_size
        config = with_batch_size(config, size)
        logger.info("Autotune: batch_size %d, with %d micro-batches in a step", size, config.micro_batches)
        data = open_batches(config)
    check_training_fits(config)

    total_steps = config.runner_config.max_steps or config.runner_config.epochs * data.train.steps_per_epoch
    if start.checkpoint:
        check_resume(start.checkpoint, config, data, total_steps, world.size)
    return Job(config, data, start, total_steps, report)
