"""Starts an Ascend job's ranks on virtual NPUs, as `msrun` would on one node."""

import socket
from functools import partial
from pathlib import Path

from dragon_ms.config import Config
from dragon_ms.runtime.child import Task
from dragon_ms.train.run import run
from dragon_ms.virtual import Machine

_HOST = "127.0.0.1"


def virtual_tasks(config: Config, size: int, log_dir: Path) -> list[Task]:
    machine = Machine(devices=size).environment()
    train = partial(run, config, races=False)  # interpreted kernels would lose every race
    if size == 1:
        return [Task("the NPU", train, log_dir / "worker_0.log", machine)]
    job = machine | {"MS_WORKER_NUM": str(size), "MS_SCHED_HOST": _HOST, "MS_SCHED_PORT": str(_free_port())}
    tasks = []
    for rank in range(size):
        own = {"MS_ROLE": "MS_WORKER"} | dict.fromkeys(("MS_NODE_ID", "RANK_ID", "DEVICE_ID"), str(rank))
        tasks.append(Task(f"rank {rank}", train, log_dir / f"worker_{rank}.log", job | own))
    scheduler = job | {"MS_ROLE": "MS_SCHED"}
    return [*tasks, Task("the scheduler", train, log_dir / "scheduler.log", scheduler, exits=True)]


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((_HOST, 0))
        return int(probe.getsockname()[1])
