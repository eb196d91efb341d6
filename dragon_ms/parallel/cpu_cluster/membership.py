"""A process's life as one of the CPU ranks."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cache

from dragon_ms.errors import ConfigError
from dragon_ms.parallel.cpu_cluster import build
from dragon_ms.parallel.cpu_cluster.transport import Transport
from dragon_ms.parallel.world import World
from dragon_ms.runtime.launch import JOB_VARIABLE, Launch, number_in


@cache
def load_hooks() -> None:
    """Loads the library whose functions must take the place of MindSpore's."""
    library = build.hooks_library()
    if "mindspore" in sys.modules:
        raise ConfigError(
            "A parallel job on CPU must start before MindSpore is imported. "
            "Call dragon_ms.train() first, or use run_dragon.py. In register_path, import it inside functions."
        )
    ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)


def preload(job: str, launch: Launch) -> None:
    """Builds the libraries, and makes this process a rank of `job`. Call it before MindSpore is imported."""
    load_hooks()
    build.kernels_library()
    os.environ.pop("MS_ROLE", None)  # or MindSpore would wait for a scheduler that has left
    os.environ.update({JOB_VARIABLE: job, "RANK_ID": str(launch.rank), "RANK_SIZE": str(launch.size)})


@contextmanager
def join(job: str, rank: int, size: int, partitioned: bool, timeout: float) -> Iterator[World]:
    """Leaving hangs up, whatever the reason, so no other rank waits for this one."""
    from dragon_ms.parallel.cpu_cluster.front_end import run_on_cpu_ranks

    strict = bool(number_in("DRAGON_CLUSTER_STRICT", 0))
    with closing(Transport(job, rank, size, timeout, strict, join_timeout=timeout)) as transport:
        run_on_cpu_ranks(transport.find_group)
        try:
            yield World(rank, size, transport.all_gather, transport.create_group, partitioned, transport.gather_in)
        except RuntimeError as error:
            if failure := transport.failure():
                raise failure from error
            raise
