"""Work that a job's ranks do side by side, and fail at as one."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from dragon_ms.errors import CheckpointError, ConfigError, DataError, DragonError

Result = TypeVar("Result")
_KINDS = {kind.__name__: kind for kind in (CheckpointError, ConfigError, DataError)}


class Ranks(Protocol):
    """What the store needs of a job's ranks."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def gather(self, value: Any) -> list[Any]: ...


def together(world: Ranks, action: Callable[[], Result]) -> Result:
    """Runs `action` on every rank. A user's mistake that one rank meets is raised on all, as the same kind of error."""
    try:
        result = action()
    except (DragonError, OSError) as error:
        world.gather([next((name for name, kind in _KINDS.items() if isinstance(error, kind)), ""), str(error)])
        raise
    for rank, problem in enumerate(world.gather(None)):
        if problem is not None:
            kind_name, message = problem
            raise _KINDS.get(kind_name, DragonError)(f"rank {rank}: {message}")
    return result
