"""A job's backend, and the shape at which that autotunes its kernels."""

import platform
from typing import Any

from dragon_ms.checkpoint import Checkpoint
from dragon_ms.config import Config
from dragon_ms.model import new_model
from dragon_ms.ops.backends import Autotuning, Backend, MicroBatchShape, new_backend
from dragon_ms.ops.backends.ascend.calls import Call
from dragon_ms.parallel import World
from dragon_ms.parallel.layout import Layout
from dragon_ms.run_folder.paths import log_file

RECORD_KEY = "kernel_trials"  # in the manifest, and in a checkpoint's meta.json


def micro_batch_shape(config: Config) -> MicroBatchShape:
    """The largest that any layer is given: fast steps repeat tokens, and hyper-connections repeat rows."""
    layout, training, settings = Layout.from_config(config), config.training, config.training_model_settings
    length = settings.seq_length // layout.context
    chunk = min(training.tbptt_chunk_size or length, length)
    rows, tokens = settings.largest_call(config.runner_config.batch_size, chunk)
    return MicroBatchShape(
        rows=rows,
        length=tokens,
        carried=chunk < length or training.tbptt_persist_across_steps or layout.context > 1,
        head_parts=layout.model if layout.by_heads else 1,
        neuron_parts=1 if layout.by_heads else layout.model,
    )


def job_calls(config: Config) -> list[Call]:
    """What one rank would ask of the Ascend kernels."""
    settings, backend = config.training_model_settings, new_backend(fused_kernels=False)
    new_model(settings.replace(vocab_size=settings.vocab_size or 256), backend=backend)  # no kernel sees it
    return [Call.at(spec, micro_batch_shape(config)) for spec in backend.specs if spec.implementation("ascend")]


def job_backend(config: Config, world: World, resumed: Checkpoint | None = None, by_speed: bool = True) -> Backend:
    autotuning = Autotuning(
        by_speed=by_speed,
        shape=micro_batch_shape(config),
        context=config.context,
        gather=world.gather,
        # The first rank of each host: its ranks share their software, and its cores.
        runs_trials=world.gather(platform.node()).index(platform.node()) == world.rank,
        logs=None if config.run_mode == "eval" else log_file(config.output_dir, world.rank).parent,  # eval writes none
        resumed=resumed.meta.get(RECORD_KEY, ()) if resumed else (),
    )
    return new_backend(config.model_settings.fused_kernels, autotuning)


def record_of(backend: Backend) -> dict[str, Any]:
    """What the manifest and each checkpoint add."""
    return {} if backend.trials() is None else {RECORD_KEY: backend.trials()}
