"""What a launcher such as `msrun` tells a process through its environment."""

from __future__ import annotations

import math
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from dragon_ms.errors import ConfigError

JOB_VARIABLE = "DRAGON_CLUSTER_JOB"
"""Names a job of CPU ranks that find each other without a scheduler."""
_PREFIXES = (
    *("MS_ROLE", "MS_SCHED", "MS_WORKER", "MS_NODE_ID", "MS_SERVER", "MS_SIMULATION_LEVEL", "MS_ENABLE_RECOVERY"),
    *("RANK_ID", "RANK_SIZE", "RANK_TABLE_FILE", "DEVICE_ID", "OMPI_", JOB_VARIABLE),
)
# Each way of starting ranks sets all of its variables. Any fewer are left from another job.
_LAUNCHERS = (
    ("MS_ROLE", "MS_WORKER_NUM", "MS_SCHED_HOST", "MS_SCHED_PORT"),
    (JOB_VARIABLE, "RANK_ID", "RANK_SIZE"),
    ("RANK_TABLE_FILE", "RANK_ID", "RANK_SIZE"),
    ("MS_SIMULATION_LEVEL", "RANK_ID", "RANK_SIZE"),
)


@dataclass(frozen=True)
class Launch:
    """`Launch()` is a process that was started by itself."""

    rank: int = 0
    """Without `--node_rank`, `msrun` gives out ranks as they join. Till then only this holds: one worker has 0."""
    size: int = 1
    device: int | None = None
    """The worker's number on its node, which is that of its device."""
    is_scheduler: bool = False
    """`msrun` runs the script once more, only to introduce the workers to each other."""
    rendezvous: str | None = None
    """The scheduler's address."""
    own_job: str | None = None

    @classmethod
    def from_environment(cls) -> Launch:
        if not _is_whole():
            return cls()
        role, host, port = map(os.environ.get, ("MS_ROLE", "MS_SCHED_HOST", "MS_SCHED_PORT"))
        size, device = int(number_in("MS_WORKER_NUM" if role else "RANK_SIZE", 1)), int(number_in("DEVICE_ID", 0))
        rank = int(number_in("RANK_ID", size - 1))
        if role and rank == 0 and "MS_NODE_ID" not in os.environ:  # the first node's workers inherit the scheduler's 0
            rank = device
        rendezvous = f"{host}:{port}" if host and port else None
        return cls(rank, size, device, role == "MS_SCHED", rendezvous, os.environ.get(JOB_VARIABLE))

    @property
    def is_first(self) -> bool:
        """Whether this is the one process that does what needs no others."""
        return self.rank == 0 and not self.is_scheduler


def is_launch_variable(name: str) -> bool:
    return name.startswith(_PREFIXES)


def is_msrun(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return any(Path(word).name == "msrun" for word in process.cmdline()[:2])
    return False


def forget_other_jobs(wants_ranks: bool = True) -> None:
    """Unsets the launch variables that are not meant for this process, since MindSpore would act on them.

    A job that wants no ranks believes even a whole set of them only if its launcher is there.
    """
    is_meant = wants_ranks or JOB_VARIABLE in os.environ or any(map(is_msrun, psutil.Process().parents()))
    if not (is_meant and _is_whole()):
        for name in list(filter(is_launch_variable, os.environ)):
            del os.environ[name]


def number_in(variable: str, default: float) -> float:
    text = os.environ.get(variable)
    if not text:
        return default
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise ConfigError(f"The environment variable {variable} must be a number, 0 or more, but is {text!r}.")


def _is_whole() -> bool:
    return any(all(map(os.environ.get, variables)) for variables in _LAUNCHERS)
