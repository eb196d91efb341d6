"""Runs functions in fresh processes, as ranks need: MindSpore's parallel context can be set up only once in each.

They fork from a server that has imported MindSpore and nothing more, so a rank starts in milliseconds.
"""

from __future__ import annotations

import faulthandler
import multiprocessing
import os
import secrets
import signal
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from dragon_ms.errors import DragonError
from dragon_ms.parallel.cpu_cluster.sockets import ClusterError
from dragon_ms.parallel.launch import JOB_VARIABLE, LAUNCH_VARIABLES

_LOG_LINES_SHOWN = 25
_QUIET = {"GLOG_v": "3", "MS_COMPILER_CACHE_ENABLE": "0"}


@dataclass(frozen=True)
class Task:
    name: str
    action: Callable[[], Any]
    """It and its result are pickled."""
    log: Path
    environment: Mapping[str, str] = field(default_factory=dict)


def rank_tasks(action: Callable[[], Any], size: int, log_dir: Path, **environment: str) -> list[Task]:
    """The ranks of one job, as `msrun` would start them."""
    shared = {JOB_VARIABLE: secrets.token_hex(8), "RANK_SIZE": str(size), **environment}
    return [
        Task(f"rank {rank}", action, log_dir / f"worker_{rank}.log", {**shared, "RANK_ID": str(rank)})
        for rank in range(size)
    ]


def run_together(tasks: Sequence[Task]) -> list[Any]:
    """Each task's result. The first that fails ends the others, and its error is raised here."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([f"{__package__}.preloaded"])
    inherited = {name: value for name, value in os.environ.items() if name not in LAUNCH_VARIABLES}
    running = {}
    results: dict[int, Any] = {}
    try:
        for index, task in enumerate(tasks):
            task.log.parent.mkdir(parents=True, exist_ok=True)
            reader, writer = context.Pipe(duplex=False)
            process = context.Process(target=_perform, args=(task, inherited, writer))
            process.start()
            writer.close()
            running[reader] = index, process
        while len(results) < len(tasks):
            for ready in wait([reader for reader, (index, _) in running.items() if index not in results]):
                assert isinstance(ready, Connection)
                index, process = running[ready]
                results[index] = _result(tasks[index], ready, process)
    finally:
        for reader, (_, process) in running.items():
            process.kill()
            process.join()
            reader.close()
    # A rank that lost a peer only says so. The peer's own error has been raised above, if it had one.
    if lost := next((result for result in results.values() if isinstance(result, ClusterError)), None):
        raise lost
    return [results[index] for index in range(len(tasks))]


def _result(task: Task, reader: Connection, process: Any) -> Any:
    try:
        result = reader.recv()
    except EOFError:
        process.join()
        ending = f"signal {-process.exitcode}" if process.exitcode < 0 else f"status {process.exitcode}"
        if process.exitcode == -signal.SIGKILL:
            ending += ", which is how the system ends a process when memory runs out"
        tail = "\n".join(task.log.read_text(errors="replace").splitlines()[-_LOG_LINES_SHOWN:])
        raise ClusterError(f"The process for {task.name} ended with {ending}. Its last lines:\n{tail}") from None
    if isinstance(result, DragonError) and not isinstance(result, ClusterError):
        raise result
    return result


def _perform(task: Task, inherited: Mapping[str, str], writer: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which ends its children
    os.environ.clear()  # the server's is as old as the server
    os.environ.update({**_QUIET, "MS_OM_PATH": str(task.log.parent), **inherited, **task.environment})
    with task.log.open("w") as log:
        os.dup2(log.fileno(), sys.stdout.fileno())
        os.dup2(log.fileno(), sys.stderr.fileno())
    faulthandler.enable()
    try:
        result = task.action()
    except DragonError as error:
        traceback.print_exc()
        result = error
    sys.stdout.flush()
    writer.send(result)
