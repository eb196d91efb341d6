"""`run_mode: train` and `finetune`: assembles the loop for a job, and closes with a sample."""

import logging
import platform
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from dragon_ms.checkpoint import CheckpointStore, together
from dragon_ms.checkpoint.lineage import run_lineage
from dragon_ms.config import Config
from dragon_ms.ops.backends import Backend
from dragon_ms.parallel import World
from dragon_ms.run_folder.log import RunLog
from dragon_ms.run_folder.metrics import plain_json
from dragon_ms.run_folder.paths import FIRST_VALIDATION_FILE
from dragon_ms.runtime import device_of
from dragon_ms.train.callbacks.base import RunStart, start_callbacks, users_callbacks
from dragon_ms.train.callbacks.builtin import builtin_callbacks
from dragon_ms.train.callbacks.sample import ClosingSample
from dragon_ms.train.loop import Loop, mean_loss, validation_scores
from dragon_ms.train.methods import methods_of
from dragon_ms.train.setup import folder
from dragon_ms.train.setup.manifest import Json, build_manifest, write_json
from dragon_ms.train.setup.parent_model import ParentModel
from dragon_ms.train.setup.resolve import Job, OpenedData, resolve
from dragon_ms.train.setup.resume import run_identity
from dragon_ms.train.setup.summary import log_summary
from dragon_ms.train.setup.transfer import first_weights
from dragon_ms.train.step.kernel_choice import job_backend, record_of

if TYPE_CHECKING:
    from dragon_ms.train.step.train_step import TrainStep

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunResult:
    """What a job hands back to Python. A field that the job's `run_mode` does not produce is None or empty."""

    step: int | None = None
    loss: float | None = None
    valid_loss: float | None = None
    checkpoint: Path | None = None
    texts: tuple[str, ...] = ()
    """The closing sample, or the continued prompts."""


def train(
    config: Config, parent: ParentModel | None, world: World, log: RunLog, early: OpenedData | None, by_speed: bool
) -> RunResult:
    """Nothing in the folder changes until every check has passed."""
    saving = config.checkpoint_monitor
    with folder.hold(config, world) as home, ExitStack() as cleanup:
        store = CheckpointStore(home, saving.keep_checkpoint_max, saving.async_save, saving.remove_redundancy, world)
        job = resolve(config, parent, store, world, early)
        config, start = job.config, job.start
        if start.checkpoint and start.done >= job.total_steps:
            logger.info("The run ended at step %d. To go on, raise --max_steps above that.", start.done)
            return RunResult(start.done, valid_loss=start.checkpoint.valid_loss, checkpoint=start.checkpoint.path)
        sample = ClosingSample(config, job.data, world.size)
        unbuilt = users_callbacks(config.callbacks, world.rank)
        users = together(world, lambda: [cleanup.enter_context(closing(each)) for each in unbuilt])
        backend = job_backend(config, world, start.checkpoint, by_speed)
        anchored = replace(job, config=config.replace(output_dir=home.anchor))  # for whatever writes files
        step = _make_step(anchored, world, backend)
        methods = [method(config, step, job.data, world) for method in methods_of(config)]

        folder.begin_writing(home, world)
        log.keep_in(home.anchor)
        _describe(job, home.anchor, world, step, record_of(backend))
        described = backend.chosen
        log_summary(job, step.model.backend)
        _validate_first_weights(anchored, world, step)
        run = RunStart(config.output_dir, start.done, job.total_steps, world.rank)
        shown = [name for method in methods for name in method.shown]
        builtin = builtin_callbacks(anchored.config, world, run, job.data.train.steps_per_epoch, shown)
        callbacks = [*(cleanup.enter_context(closing(each)) for each in builtin), *users]
        start_callbacks(callbacks, run, start.checkpoint.meta.get("callbacks", {}) if start.checkpoint else {})
        loop = Loop(job, world, step, store, _meta(job) | record_of(backend), methods, callbacks)
        loop.run()
        if any(world.gather(backend.chosen != described)):  # a call was too large for its kernels
            _describe(job, home.anchor, world, step, record_of(backend))
    skipped = f", {loop.skips.total} of them skipped" if loop.skips.total else ""
    logger.info("Finished %d steps%s. The model is in %s", loop.done, skipped, home.path)
    return RunResult(loop.done, loop.loss, loop.valid_loss, store.path_of(loop.done), sample.show(step.model))


def _make_step(job: Job, world: World, backend: Backend) -> "TrainStep":
    from dragon_ms.train.step.train_step import make_step

    config, checkpoint, settings = job.config, job.start.checkpoint, job.config.training_model_settings
    read = checkpoint.read if checkpoint else first_weights(config, job.start.weights, job.data.tokenizer)
    for method in methods_of(config):
        settings = method.model_settings(settings)
    step = make_step(config, settings, world, backend)
    if checkpoint:
        step.restore(read, checkpoint.meta["counters"])
    else:
        step.load_weights(read)
    return step


def _meta(job: Job) -> Json:
    """What every checkpoint of this launch records."""
    identity = run_identity(job.config, job.data, job.total_steps, job.start.transfer(job.config))
    lineage = run_lineage(identity, job.start.checkpoint, job.start.weights)
    return identity | {"lineage": lineage, "startup_autotune": job.autotune_report}


def _describe(job: Job, home: Path, world: World, step: "TrainStep", kernel_choices: Json) -> None:
    config, weights, nodes = job.config, job.start.weights, len(set(world.gather(platform.node())))
    manifest = build_manifest(
        config,
        step.model.implementations(),
        job.data.fingerprint,
        nodes,
        job.autotune_report,
        has_validation_data=job.data.valid is not None,
    )
    if device := device_of(config.context):
        manifest["device"] = asdict(device)
    manifest |= {"initial_weights": str(weights.path) if weights else None, **kernel_choices}
    folder.on_primary(world, lambda: folder.describe_run(config, job.data.tokenizer, manifest, home))


def _validate_first_weights(job: Job, world: World, step: "TrainStep") -> None:
    config, weights, valid = job.config, job.start.weights, job.data.valid
    if not (weights and valid and config.do_eval):
        return
    loss = mean_loss(validation_scores(step, valid))
    logger.info("Before step 1: validation loss %.4f", loss)
    record = {
        "split": "val",
        "mean_loss": loss,
        "num_batches": len(valid),
        "init_checkpoint_path": str(weights.path),
        "init_checkpoint_step": weights.step,
        **{f"init_transfer_{key}": value for key, value in config.training.init_transfer.to_mapping().items()},
    }
    folder.on_primary(world, lambda: write_json(config.output_dir / FIRST_VALIDATION_FILE, plain_json(record)))
