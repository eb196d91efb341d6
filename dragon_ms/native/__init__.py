"""The compiled library. It is built once for each instruction set, and the best one for this processor is loaded."""

import ctypes
import math
import os
from functools import cache
from pathlib import Path

from dragon_ms.errors import DragonError

FOLDER = Path(__file__).parent
CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")
NOT_BUILT = (
    "the C++ library is not built, so the slower plain operators run; "
    "install a C++17 compiler and run `python -m dragon_ms.native.build`"
)


def _path(instruction_set: str) -> Path:
    return FOLDER / f"libdragon_{instruction_set}.so"


@cache
def instruction_sets() -> tuple[str, ...]:
    """Those that are built and that this processor runs, best first."""
    if not _path("baseline").exists():
        return ()
    ask = ctypes.CDLL(str(_path("baseline"))).dragon_instruction_sets
    ask.restype = ctypes.c_char_p
    return tuple(name for name in ask().decode().split() if _path(name).exists())


def thread_count() -> int:
    for name in ("DRAGON_NUM_THREADS", "OMP_NUM_THREADS"):
        if value := os.environ.get(name, "").split(",")[0].strip():
            if not value.isdecimal() or int(value) < 1:
                raise DragonError(f"{name} is {value!r}, but it must be a number of threads from 1 up.")
            return int(value)
    cores = len(os.sched_getaffinity(0))
    try:  # a container sees every core of its host, and is throttled beyond its quota
        quota, period = map(int, CPU_QUOTA.read_text().split())
    except (OSError, ValueError):  # no such file, or "max"
        return cores
    return min(cores, math.ceil(quota / period))


def chosen_instruction_set() -> str | None:
    """The best one, or the one that DRAGON_ISA names; None where nothing is built."""
    usable = instruction_sets()
    if not usable:
        return None
    asked = os.environ.get("DRAGON_ISA") or usable[0]
    if asked not in usable:
        raise DragonError(f"DRAGON_ISA is {asked!r}, but this machine runs only: {', '.join(usable)}.")
    return asked


def load_library(instruction_set: str | None = None) -> ctypes.CDLL | None:
    instruction_set = instruction_set or chosen_instruction_set()
    return _load(instruction_set) if instruction_set else None


@cache
def _load(instruction_set: str) -> ctypes.CDLL:
    library = ctypes.CDLL(str(_path(instruction_set)))
    library.dragon_last_error.restype = ctypes.c_char_p
    library.dragon_set_threads(thread_count())
    return library
