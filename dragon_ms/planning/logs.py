"""A check leaves its children's logs in the run folder only if one of them fails."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dragon_ms.errors import DragonError


@contextmanager
def kept_on_failure(logs: Path, destination: Path) -> Iterator[None]:
    try:
        yield
    except DragonError as error:
        with suppress(OSError):  # the error itself matters more
            shutil.copytree(logs, destination, dirs_exist_ok=True)
            error.args = (f"{error}\nThe logs are in {destination}.",)
        raise
