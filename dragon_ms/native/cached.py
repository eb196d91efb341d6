"""Builds that happen on first use, in the user's cache."""

from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from dragon_ms.errors import DragonError
from dragon_ms.files.durable import staged
from dragon_ms.native.build import BuildError


def built_once(what: str, cache: Path, name: str, build: Callable[[Path], object]) -> Path:
    """`cache / name`, which `build` makes at the path that it is given. Of ranks that ask at once, one builds."""
    target = cache / name
    try:
        if not target.exists():
            cache.mkdir(mode=0o700, parents=True, exist_ok=True)
            with FileLock(cache / "build.lock"):
                if not target.exists():
                    with staged(target) as draft:
                        build(draft)
    except BuildError as error:
        raise DragonError(f"{what} could not be built: {error}") from None
    except OSError as error:
        raise DragonError(f"Cannot write to {cache}: {error.strerror}. Point DRAGON_CACHE_DIR elsewhere.") from error
    return target
