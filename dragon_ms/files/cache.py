"""Cache entries that many processes may ask for at once.

An entry is a folder named after the digest of all that it depends on. One process builds it under a lock and renames
it into place, so an entry that exists is whole.
"""

import functools
import hashlib
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
from filelock import FileLock

from dragon_ms.errors import DataError
from dragon_ms.files import expand_home
from dragon_ms.files.durable import staged
from dragon_ms.files.mapped import map_array

logger = logging.getLogger(__name__)

CACHE_FORMAT = 1
_LISTING = "files.json"


def digest(description: Any) -> str:
    """A digest of JSON data that is the same in every process."""
    return hashlib.sha256(json.dumps(description, sort_keys=True, default=str).encode()).hexdigest()[:24]


def file_stamp(path: Path) -> list[Any]:
    """Changes whenever the file does: unlike the modification time, the change time cannot be set back."""
    status = path.stat()
    return [str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def default_cache_dir() -> Path:
    """The root of all that is cached for this user. It need not exist yet."""
    return expand_home(os.environ.get("DRAGON_CACHE_DIR") or platformdirs.user_cache_dir("dragon_ms"))


class Cache:
    """Entries under `folder`; where that is read-only, under the user's cache or the temporary folder."""

    def __init__(self, folder: str | Path | None = None) -> None:
        self.folder = expand_home(folder) if folder else default_cache_dir()
        self.is_chosen = bool(folder)
        self._temporary = Path(tempfile.gettempdir()) / f"dragon_ms-{os.getuid()}"

    def find(self, kind: str, key: Any) -> Path | None:
        """The entry for `key`, if there is a whole one in `folder`."""
        entry = self.folder / _name(kind, key)
        return entry if _is_whole(entry) else None

    def entry(self, kind: str, key: Any, build: Callable[[Path], Any]) -> Path:
        """The entry for `key`. If there is no whole one, `build` writes its files into an empty folder."""
        if found := self.find(kind, key):
            return found
        entry = self._writable_folder() / _name(kind, key)
        try:
            _build_once(entry, build)
        except OSError as error:
            raise DataError(
                f"Cannot write the data cache {entry}: {error.strerror or error}. "
                "Free some space, or name another folder in cache_dir, path_to_cache or DRAGON_CACHE_DIR."
            ) from error
        return entry

    def arrays(self, kind: str, key: Any, build: Callable[[], dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
        """The memory-mapped arrays for `key`."""

        def save(folder: Path) -> None:
            for name, array in build().items():
                np.save(folder / f"{name}.npy", array)

        files = self.entry(kind, key, save).glob("*.npy")
        return {file.stem: map_array(file) for file in files}

    def _writable_folder(self) -> Path:
        for root in (self.folder, default_cache_dir()):
            if _can_write(root):
                break
        else:
            root = self._temporary
            root.mkdir(mode=0o700, exist_ok=True)
            if root.stat().st_uid != os.getuid():
                raise DataError(f"{self.folder} is read-only. Name a writable folder in DRAGON_CACHE_DIR.")
        if root != self.folder:
            _warn_once(self.folder, root)
        return root


def _name(kind: str, key: Any) -> Path:
    return Path(kind) / digest([CACHE_FORMAT, key])


@functools.cache
def _warn_once(folder: Path, stand_in: Path) -> None:
    logger.warning("%s is read-only, so data is cached in %s", folder, stand_in)


def _is_whole(entry: Path) -> bool:
    """Cleaners of scratch space delete single files, so an entry lists its own."""
    try:
        sizes = json.loads((entry / _LISTING).read_text())
        return all((entry / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError):
        return False


def _can_write(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder):
            return True
    except OSError:
        return False


def _build_once(entry: Path, build: Callable[[Path], Any]) -> None:
    entry.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{entry}.lock"):
        if _is_whole(entry):
            return
        for leftover in (entry, *entry.parent.glob(f".{entry.name}.*.partial")):
            shutil.rmtree(leftover, ignore_errors=True)
        with staged(entry) as draft:
            draft.mkdir()
            build(draft)
            sizes = {file.name: file.stat().st_size for file in draft.iterdir()}
            (draft / _LISTING).write_text(json.dumps(sizes))
