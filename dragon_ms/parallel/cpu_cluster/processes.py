"""Runs functions in fresh CPU processes, as ranks need: MindSpore's parallel context can be set up only once in each.

They fork from a server that has imported MindSpore and nothing more, so a rank starts in milliseconds.
"""

from __future__ import annotations

import multiprocessing
import os
import secrets
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from dragon_ms.parallel.cpu_cluster.sockets import ClusterError
from dragon_ms.runtime.child import Task, run_children, serve
from dragon_ms.runtime.launch import JOB_VARIABLE

_QUIET = {"GLOG_v": "3", "MS_COMPILER_CACHE_ENABLE": "0"}


def rank_tasks(action: Callable[[], Any], size: int, log_dir: Path, **environment: str) -> list[Task]:
    """The ranks of one job, as `msrun` would start them."""
    shared = {JOB_VARIABLE: secrets.token_hex(8), "RANK_SIZE": str(size), **environment}
    return [
        Task(f"rank {rank}", action, log_dir / f"worker_{rank}.log", {**shared, "RANK_ID": str(rank)})
        for rank in range(size)
    ]


def run_together(tasks: Sequence[Task], watch: Callable[[], object] = lambda: None) -> list[Any]:
    """Each task's result. The first that fails ends the others, and its error is raised here."""
    return run_children(tasks, _Forked, watch, consequences=(ClusterError,))


class _Forked:
    def __init__(self, request: Path, environment: Mapping[str, str], log: Path) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([f"{__package__}.preloaded"])
        self._process = context.Process(target=_serve_forked, args=(request, environment, log))
        self._process.start()
        self.pid, self.kill, self.wait = self._process.pid, self._process.kill, self._process.join

    def poll(self) -> int | None:
        return self._process.exitcode


def _serve_forked(request: Path, environment: Mapping[str, str], log: Path) -> None:
    os.environ.clear()  # the server's is as old as the server
    os.environ.update({**_QUIET, **environment})
    with log.open("a") as output:
        os.dup2(output.fileno(), sys.stdout.fileno())
        os.dup2(output.fileno(), sys.stderr.fileno())
    serve(request)
