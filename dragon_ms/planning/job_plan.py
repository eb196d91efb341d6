"""Compiles one rank of each pipeline stage, and writes what a run would write before its first step."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from dragon_ms.checkpoint.store import CHECKPOINT_FOLDER
from dragon_ms.config import Config
from dragon_ms.errors import ConfigError, DragonError
from dragon_ms.model.capacity import machine_bytes
from dragon_ms.parallel import World
from dragon_ms.parallel.cpu_cluster.processes import run_together
from dragon_ms.parallel.job import is_partitioned
from dragon_ms.parallel.layout import Layout
from dragon_ms.parallel.strategy.folder import describe_strategies, strategy_file
from dragon_ms.planning.settings import device_if_present, virtual_machine, with_data_if_present
from dragon_ms.planning.stage import StagePlan, compile_stage, dry_environment
from dragon_ms.runtime.child import Task, run_children
from dragon_ms.runtime.device import Device
from dragon_ms.train.setup import folder
from dragon_ms.train.setup.manifest import build_manifest, write_manifest
from dragon_ms.train.setup.new_run import check_new_run

_LOGS = Path("log", "plan")
_MOST_COMPILERS = 8
_COMPILER_BYTES, _LAYER_BYTES = 1 << 30, 100 << 20  # a compiler's memory, and what each layer adds


@dataclass(frozen=True)
class Plan:
    config: Config
    """With the folder that the files went to."""
    layout: Layout
    stages: list[StagePlan]
    data: list[str] | None = None
    """What a run would log of its data; None where that is not on this machine."""
    device: Device | None = None
    """This machine's, if it has one of the job's kind."""

    @property
    def is_limited_by_device(self) -> bool:
        """Its whole memory counts, since another job may be using some now."""
        context = self.config.context
        is_capped = "max_device_memory" in context.model_fields_set
        return self.device is not None and not (is_capped and context.max_device_bytes <= self.device.total_bytes)

    @property
    def room_bytes(self) -> int:
        """For a rank. CPU ranks are taken to share this machine."""
        context = self.config.context
        if context.device_target == "CPU":
            return machine_bytes() // self.layout.size
        return self.device.total_bytes if self.device and self.is_limited_by_device else context.max_device_bytes

    @property
    def fits(self) -> bool:
        return max(stage.memory_bytes for stage in self.stages) <= self.room_bytes


def make_plan(config: Config, kernels: bool = False, backend: bool = False) -> Plan:
    """An Ascend job has the plain operators, which it falls back on, unless its `kernels` are asked for."""
    if (kernels or backend) and config.context.device_target != "Ascend":
        raise ConfigError(
            f"--kernels and --backend are for Ascend, but device_target is {config.context.device_target}."
        )
    config, data = with_data_if_present(config.replace(run_mode="train"))
    layout = Layout.from_config(config)
    if any((config.output_dir / CHECKPOINT_FOLDER).glob("step_*")):  # a run's own files describe its checkpoints
        config = config.replace(output_dir=config.output_dir / "plan")
    else:
        check_new_run(config)
    with folder.hold(config, World()), TemporaryDirectory(prefix="dragon_plan_") as scratch:
        draft, partitioned = config.replace(output_dir=Path(scratch)), is_partitioned(config, layout)
        with kept_on_failure(draft.output_dir / _LOGS, config.output_dir / _LOGS):
            stages = _compile(draft, layout, partitioned, kernels, backend)
            # Whole replicas write no strategy, but the partitioner lays them out alike.
            if layout.size > 1 and not partitioned:
                _compile(draft, layout, partitioned=True, kernels=False, backend=False)
        if layout.size > 1:
            _copy_strategies(draft, config, layout)
        on_cpu = config.context.device_target == "CPU"  # a device chooses its operators when it starts
        write_manifest(config.output_dir, build_manifest(config, stages[0].operators if on_cpu else None))
    return Plan(config, layout, stages, data, device_if_present(config))


@contextmanager
def kept_on_failure(logs: Path, destination: Path) -> Iterator[None]:
    """A check leaves its children's logs in the run folder only if one of them fails."""
    try:
        yield
    except DragonError as error:
        with suppress(OSError):  # the error itself matters more
            shutil.copytree(logs, destination, dirs_exist_ok=True)
            error.args = (f"{error}\nThe logs are in {destination}.",)
        raise


def _compile(config: Config, layout: Layout, partitioned: bool, kernels: bool, backend: bool) -> list[StagePlan]:
    on_cpu, device, tasks = config.context.device_target == "CPU", device_if_present(config), []
    for rank in range(0, layout.size, layout.stage_size):
        dumps = config.output_dir / f"graphs_{rank}_{partitioned}"
        action = partial(compile_stage, config, rank, partitioned, kernels, dumps)
        log = config.output_dir / _LOGS / f"rank_{rank}.log"
        machine = {} if on_cpu else virtual_machine(1, device).environment()
        tasks.append(Task(f"rank {rank}", action, log, machine | dry_environment(rank, layout.size, dumps, backend)))
    room = machine_bytes() // (_COMPILER_BYTES + _LAYER_BYTES * config.model_settings.n_layer)
    together = max(min(len(os.sched_getaffinity(0)), _MOST_COMPILERS, room), 1)
    rounds = (tasks[start : start + together] for start in range(0, len(tasks), together))
    return [stage for some in rounds for stage in (run_together if on_cpu else run_children)(some)]


def _copy_strategies(draft: Config, config: Config, layout: Layout) -> None:
    """A stage's ranks all have the same file."""
    describe_strategies(config.output_dir, config.training_model_settings, layout)
    for rank in range(layout.size):
        first = rank - rank % layout.stage_size
        shutil.copyfile(strategy_file(draft.output_dir, first), strategy_file(config.output_dir, rank))
