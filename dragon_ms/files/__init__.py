"""What every package needs of files: reading users' own, atomic writes, downloads, and the cache."""

import os
from pathlib import Path


def expand_home(path: str | os.PathLike[str]) -> Path:
    """Expands `~` as a shell does: `~draft` stays a plain name if there is no such user, where pathlib would raise."""
    return Path(os.path.expanduser(path))
