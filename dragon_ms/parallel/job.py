"""Joins this process to the job that started it."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from dragon_ms.config import Config
from dragon_ms.errors import ConfigError
from dragon_ms.parallel.layout import Layout
from dragon_ms.parallel.world import World
from dragon_ms.runtime import check_device
from dragon_ms.runtime.launch import Launch


def prepare(config: Config) -> None:
    """Refuses a layout that cannot run on this launch. Call it before MindSpore is imported."""
    launch = Launch.from_environment()
    check_device(config.context.device_target)
    if launch.size > 1 and not config.use_parallel:
        raise ConfigError(
            f"{launch.size} workers were started, but use_parallel is False, so each would run the whole job. "
            f"Pass --use_parallel True --parallel_config.data_parallel {launch.size}, or start one process."
        )
    layout = Layout.from_config(config, launch.size)
    if layout.size > 1 and config.context.device_target == "CPU":
        os.environ.setdefault("OMP_NUM_THREADS", str(max(len(os.sched_getaffinity(0)) // layout.size, 1)))
    if _uses_cpu_cluster(config, layout, launch):
        if launch.is_scheduler:
            raise SystemExit(0)  # these ranks find each other
        from dragon_ms.parallel.cpu_cluster import membership

        membership.preload()


@contextmanager
def join(config: Config) -> Iterator[World]:
    """Connects to the other ranks, once the device is set up."""
    launch = Launch.from_environment()
    layout = Layout.from_config(config, launch.size)
    if layout.size == 1:
        yield World()
    elif _uses_cpu_cluster(config, layout, launch):
        from dragon_ms.parallel.cpu_cluster import membership

        job = launch.own_job or f"{launch.rendezvous} {config.output_dir.absolute()}"
        with membership.join(job, launch.rank, launch.size, partitioned=layout.semi_auto) as world:
            yield world
    else:
        yield _join_stock(launch, is_partitioned(config, layout))


def is_partitioned(config: Config, layout: Layout) -> bool:
    """Whether a job under msrun goes through MindSpore's partitioner, rather than keeping whole replicas."""
    return layout.semi_auto and not (config.context.device_target == "CPU" and layout.is_plain_data_parallel)


def _uses_cpu_cluster(config: Config, layout: Layout, launch: Launch) -> bool:
    """MindSpore's own CPU collectives serve plain data parallelism under msrun, and nothing more."""
    stock_suffices = layout.is_plain_data_parallel and launch.own_job is None
    return config.context.device_target == "CPU" and layout.size > 1 and not stock_suffices


def _join_stock(launch: Launch, partitioned: bool) -> World:
    from mindspore import Tensor, communication, ops

    communication.init()
    if launch.is_scheduler:
        raise SystemExit(0)
    everyone, size = communication.GlobalComm.WORLD_COMM_GROUP, communication.get_group_size()
    gather = ops.AllGather(everyone)

    def all_gather(words: np.ndarray) -> np.ndarray:
        return np.asarray(gather(Tensor(words)).asnumpy()).reshape(size, -1)

    def create_group(name: str, ranks: Sequence[int]) -> str:
        if len(ranks) == size:
            return str(everyone)
        communication.create_group(name, list(ranks))
        return name

    return World(communication.get_rank(), size, all_gather, create_group, partitioned)
