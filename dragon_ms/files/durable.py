"""Files and folders that appear whole or not at all, and stay after a power cut."""

import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dragon_ms.errors import CheckpointError


def sync(path: Path) -> None:
    """Flushes a file's content, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def sync_tree(path: Path) -> None:
    for inner in path.rglob("*") if path.is_dir() else ():
        sync(inner)
    sync(path)


def publish(draft: Path, target: Path) -> None:
    """Gives a finished, synced file or folder its final name."""
    draft.replace(target)
    sync(target.parent)


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yields a hidden path at which to make a file or a folder. It becomes `target` if the block succeeds.

    A file replaces a file, and a folder an empty folder. A link at `target` is followed.
    """
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial")
    try:
        yield draft
        sync_tree(draft)
        publish(draft, target)
    finally:
        remove(draft)


def write_whole(path: Path, content: str | bytes) -> None:
    """A reader, a kill or a full disk finds the old content or the new one."""
    with staged(path) as draft:
        draft.write_bytes(content.encode() if isinstance(content, str) else content)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    elif path.exists():
        path.unlink()


def copy_folder(source: Path, target: Path) -> None:
    """Copies contents but not permissions, so that a read-only source gives a copy that can be deleted."""
    target.mkdir()
    for file in source.iterdir():
        if file.is_file():
            shutil.copyfile(file, target / file.name)


@contextmanager
def writing(target: Path) -> Iterator[None]:
    """Reports a failed write as the user's to fix."""
    try:
        yield
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        cause = "the disk is full; free some space or choose another folder" if is_full else error.strerror or error
        raise CheckpointError(f"Cannot write {target}: {cause}. Nothing that was saved before is lost.") from error


@contextmanager
def new_output(target: Path) -> Iterator[Path]:
    """`staged`, for a model that must not overwrite anything."""
    target = target.resolve()
    if target.is_file() or (target.is_dir() and any(target.iterdir())):
        raise CheckpointError(f"{target} already exists. Remove it, or choose another name.")
    with writing(target), staged(target) as draft:
        yield draft
