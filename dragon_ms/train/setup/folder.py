"""The run folder: one job at a time holds it, and all of that job's ranks see it."""

import errno
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from dragon_ms.checkpoint import together
from dragon_ms.checkpoint.step_folder import tokenizer_in
from dragon_ms.checkpoint.stored_model import SETTINGS_FILE as EXPORT_FILE
from dragon_ms.config import Config, dump_config
from dragon_ms.data.tokenizers import Tokenizer
from dragon_ms.errors import CheckpointError, ConfigError
from dragon_ms.files.durable import copy_folder, staged, write_whole
from dragon_ms.parallel import World
from dragon_ms.run_folder.paths import (
    CHECKPOINT_FOLDER,
    CONFIG_FILE,
    LOCK_FILE,
    MANIFEST_FILE,
    MARKER_PREFIX,
    METRICS_FILE,
    TOKENIZER_FOLDER,
    RunFolder,
    log_file,
)
from dragon_ms.train.setup.manifest import Json, write_manifest
from dragon_ms.train.setup.starting_point import resume_flag

_SHARING_PATIENCE = 30.0  # seconds; NFS may cache a folder's listing for that long


def on_primary(world: World, action: Callable[[], object]) -> None:
    """Runs `action` on one rank, while the others wait for its outcome."""
    together(world, lambda: action() if world.is_primary else None)


@contextmanager
def hold(config: Config, world: World) -> Iterator[RunFolder]:
    """Makes the folder and locks it. The system releases the lock of a job that was killed."""
    name, job = config.output_dir, world.broadcast(secrets.token_hex(4))
    with ExitStack() as stack:
        stack.enter_context(_explaining_full_disk(config))
        on_primary(world, lambda: _check_free(name))
        on_primary(world, lambda: stack.enter_context(_locked(name, job)))
        yield together(world, lambda: _find(name, job))


def begin_writing(home: RunFolder, world: World) -> None:
    """Call it once every check has passed. A job that is still at work here, having lost its lock file, stops."""

    def take_over() -> None:
        if home.is_lost():
            raise ConfigError(f"{home.name} was deleted, or taken by another job, while this one was starting.")
        for marker in set(home.anchor.glob(f"{MARKER_PREFIX}*")) - {home.marker}:
            marker.unlink(missing_ok=True)

    on_primary(world, take_over)


def describe_run(config: Config, tokenizer: Tokenizer, manifest: Json, folder: Path) -> None:
    """Writes the files that say what the run is."""
    original = folder / f"{TOKENIZER_FOLDER}.original"
    if tokenizer_in(folder) and not (folder / CONFIG_FILE).exists() and not original.exists():  # no run wrote it
        with staged(original) as draft:
            copy_folder(folder / TOKENIZER_FOLDER, draft)
    tokenizer.save(folder / TOKENIZER_FOLDER)
    write_whole(folder / CONFIG_FILE, dump_config(config))
    write_manifest(folder, manifest)


def _check_free(folder: Path) -> None:
    """A run overwrites files of common names, and an export would be loaded in place of the checkpoints beside it."""
    manifest = folder / MANIFEST_FILE
    has_run = log_file(folder, 0).parent.is_dir() or (folder / CHECKPOINT_FOLDER).is_dir()
    foreign = [name for name in (CONFIG_FILE, METRICS_FILE) if (folder / name).is_file()]
    if manifest.is_file() and b'"parallel_spec"' not in manifest.read_bytes():  # `dragon plan`'s may be replaced
        foreign.append(MANIFEST_FILE)
    if (folder / EXPORT_FILE).is_file():
        problem = "an export"
    elif foreign and not has_run:
        problem = f"a {foreign[0]} that no run wrote, and that this one would overwrite"
    else:
        return
    raise ConfigError(f"output_dir {folder} holds {problem}. Give the run a folder of its own with --output_dir.")


@contextmanager
def _locked(name: Path, job: str) -> Iterator[None]:
    try:
        name.mkdir(parents=True, exist_ok=True)
        home = RunFolder(name, job)
        lock = FileLock(home.anchor / LOCK_FILE, blocking=False)
        lock.acquire()
        home.marker.touch()
    except Timeout:
        raise ConfigError(
            f"Another run is using {name}. Wait for it to end, or give this one its own folder with --output_dir."
        ) from None
    except OSError as error:
        cause = "it is a file" if name.is_file() else error.strerror
        raise ConfigError(f"output_dir {name} cannot be used: {cause}. Choose another with --output_dir.") from error
    try:
        yield
    finally:
        with suppress(OSError):
            home.marker.unlink()
        lock.release()


def _find(name: Path, job: str) -> RunFolder:
    deadline = time.monotonic() + _SHARING_PATIENCE
    while not (name / f"{MARKER_PREFIX}{job}").exists():
        if time.monotonic() > deadline:
            raise ConfigError(
                f"output_dir {name} is not the folder that rank 0 writes to. "
                "A job on several nodes needs it on a file system that they all share."
            )
        time.sleep(0.2)
    return RunFolder(name, job)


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
