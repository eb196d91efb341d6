"""The run folder: one job at a time holds it, and all of that job's ranks see it."""

import errno
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from dragon_ms.checkpoint import together
from dragon_ms.checkpoint.run_folder import (
    CHECKPOINT_FOLDER,
    CONFIG_FILE,
    LOCK_FILE,
    MANIFEST_FILE,
    TOKENIZER_FOLDER,
    log_file,
)
from dragon_ms.checkpoint.stored_model import SETTINGS_FILE as EXPORT_FILE
from dragon_ms.config import Config, dump_config
from dragon_ms.data.tokenizers import Tokenizer
from dragon_ms.durable import write_whole
from dragon_ms.errors import CheckpointError, ConfigError
from dragon_ms.parallel import World
from dragon_ms.train.manifest import Json, write_manifest
from dragon_ms.train.start import resume_flag

_SHARING_PATIENCE = 30.0  # seconds; NFS may cache a folder's listing for that long


def on_primary(world: World, action: Callable[[], object]) -> None:
    """Runs `action` on one rank, while the others wait for its outcome."""
    together(world, lambda: action() if world.is_primary else None)


@contextmanager
def hold(config: Config, world: World) -> Iterator[None]:
    """Makes the folder and locks it. The system releases the lock of a job that was killed."""
    folder = config.output_dir
    with ExitStack() as stack:
        stack.enter_context(_explaining_full_disk(config))
        on_primary(world, lambda: _check_free(folder))
        on_primary(world, lambda: stack.callback(_lock(folder).release))
        if world.size > 1:
            _check_shared(folder, world)
        yield


def describe_run(config: Config, tokenizer: Tokenizer, manifest: Json) -> None:
    """Writes the files that say what the run is."""
    tokenizer.save(config.output_dir / TOKENIZER_FOLDER)
    write_whole(config.output_dir / CONFIG_FILE, dump_config(config))
    write_manifest(config.output_dir, manifest)


def _check_free(folder: Path) -> None:
    """A run overwrites files of common names, and an export would be loaded in place of the checkpoints beside it."""
    settings, manifest = folder / CONFIG_FILE, folder / MANIFEST_FILE
    has_run = log_file(folder, 0).parent.is_dir() or (folder / CHECKPOINT_FOLDER).is_dir()
    if (folder / EXPORT_FILE).is_file():
        problem = "an export"
    elif not has_run and settings.is_file():
        problem = f"a {CONFIG_FILE} that no run wrote, and that this one would overwrite"
    elif not has_run and manifest.is_file() and b'"parallel_spec"' not in manifest.read_bytes():  # a plan's may go
        problem = f"a {MANIFEST_FILE} that no run wrote, and that this one would overwrite"
    else:
        return
    raise ConfigError(f"output_dir {folder} holds {problem}. Give the run a folder of its own with --output_dir.")


def _lock(folder: Path) -> FileLock:
    lock = FileLock(folder / LOCK_FILE, blocking=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise ConfigError(
            f"Another run is using {folder}. Wait for it to end, or give this one its own folder with --output_dir."
        ) from None
    except OSError as error:
        cause = "it is a file" if folder.is_file() else error.strerror
        raise ConfigError(f"output_dir {folder} cannot be used: {cause}. Choose another with --output_dir.") from error
    return lock


def _check_shared(folder: Path, world: World) -> None:
    marker = folder / f".job_{world.broadcast(secrets.token_hex(8))}"

    def find_marker() -> None:
        deadline = time.monotonic() + _SHARING_PATIENCE
        while not marker.exists():
            if time.monotonic() > deadline:
                raise ConfigError(
                    f"output_dir {folder} is not the folder that rank 0 writes to. "
                    "A job on several nodes needs it on a file system that they all share."
                )
            time.sleep(0.2)

    try:
        on_primary(world, marker.touch)
        together(world, find_marker)
    finally:
        if world.is_primary:
            marker.unlink(missing_ok=True)


@contextmanager
def _explaining_full_disk(config: Config) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise CheckpointError(
            f"Cannot write to {error.filename or config.output_dir}: {error.strerror}. "
            f"The checkpoints so far are whole. Free some space, then continue with {resume_flag(config)}."
        ) from error
