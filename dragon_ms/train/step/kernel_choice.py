"""The shapes at which a job's Ascend kernels are tried, and the autotuner that its ranks share."""

import platform
from typing import Any

from dragon_ms.checkpoint import Checkpoint
from dragon_ms.config import Config
from dragon_ms.model import new_model
from dragon_ms.ops.backends import Backend, form_class, new_backend
from dragon_ms.ops.backends.ascend.autotune import Autotuner
from dragon_ms.ops.backends.ascend.calls import Call, Piece
from dragon_ms.ops.backends.ascend.toolchain import own_device
from dragon_ms.parallel import World
from dragon_ms.parallel.layout import Layout
from dragon_ms.run_folder.paths import log_file

RECORD_KEY = "kernel_trials"  # in the manifest, and in a checkpoint's meta.json


def job_piece(config: Config) -> Piece:
    """The largest that any layer is given: fast steps repeat tokens, and hyper-connections repeat rows."""
    layout, training, settings = Layout.from_config(config), config.training, config.training_model_settings
    length = settings.seq_length // layout.context
    row_copies, token_copies = settings.most_copies
    chunk = min(training.tbptt_chunk_size or length, length)
    return Piece(
        rows=config.runner_config.batch_size * row_copies,
        length=chunk * token_copies,
        carried=chunk < length or training.tbptt_persist_across_steps or layout.context > 1,
        head_parts=layout.model if layout.by_heads else 1,
        neuron_parts=1 if layout.by_heads else layout.model,
    )


def job_calls(config: Config) -> list[Call]:
    """What one rank would ask of the kernels."""
    settings, backend, piece = config.training_model_settings, new_backend(fused_kernels=False), job_piece(config)
    new_model(settings.replace(vocab_size=settings.vocab_size or 256), backend=backend)  # no kernel sees it
    return [piece.call(spec) for spec in backend.specs if form_class(spec, "triton")]


def job_backend(config: Config, world: World, resumed: Checkpoint | None = None, races: bool = True) -> Backend:
    """On Ascend the first rank of each host tries the kernels: its ranks share their software, and its cores."""
    fused_kernels = config.model_settings.fused_kernels
    if config.context.device_target != "Ascend":
        return new_backend(fused_kernels)
    kept = resumed.meta.get(RECORD_KEY, ()) if resumed else ()
    logs = None if config.run_mode == "eval" else log_file(config.output_dir, world.rank).parent  # it writes no files
    tries = world.gather(platform.node()).index(platform.node()) == world.rank
    autotuner = Autotuner(own_device(config.context), job_piece(config), world.gather, kept, logs, tries, races)
    return new_backend(fused_kernels, autotuner)


def record_of(backend: Backend) -> dict[str, Any]:
    """What the manifest and each checkpoint add."""
    return {RECORD_KEY: backend.autotuner.record()} if isinstance(backend.autotuner, Autotuner) else {}
