"""Paths as users write them."""

import os
from pathlib import Path


def expand_home(path: str | Path) -> Path:
    """Expands `~` as a shell does: `~draft` stays a plain name if there is no such user, where pathlib would raise."""
    return Path(os.path.expanduser(path))
