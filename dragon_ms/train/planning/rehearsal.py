"""Runs a job's layout on CPU ranks, with a shrunken model and mock data, and compares it with one process."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from dragon_ms.checkpoint import open_checkpoint
from dragon_ms.config import Config, parse_config
from dragon_ms.errors import ConfigError
from dragon_ms.model.capacity import machine_bytes
from dragon_ms.model.miniature import miniature
from dragon_ms.parallel.cpu_cluster.processes import rank_tasks, run_together
from dragon_ms.parallel.job import is_partitioned
from dragon_ms.parallel.layout import Layout
from dragon_ms.runtime.child import Task
from dragon_ms.train.metrics import read_metrics
from dragon_ms.train.new_run import check_new_run
from dragon_ms.train.planning.settings import fused_kernels, without_data
from dragon_ms.train.run import run

TOLERANCE = 1e-4
"""Of losses and gradient norms, relative."""
TENSOR_TOLERANCE = 1e-3
"""Of a checkpoint's tensors, relative to the length of each."""

_KEPT = ("seed", "optimizer", "use_parallel", "parallel_config", "parallel", "recompute_config", "runner_wrapper")
_TRAINING_KEYS = ("sequence_kernel_override", "tbptt_persist_across_steps", "module_lr_scales")
_RANK_BYTES = 400 << 20
_ROWS, _TOKENS = 2, 16


@dataclass(frozen=True)
class Figure:
    name: str
    on_ranks: float
    alone: float

    @property
    def difference(self) -> float:
        return abs(self.on_ranks - self.alone) / abs(self.alone) if self.on_ranks != self.alone else 0.0


@dataclass(frozen=True)
class Comparison:
    figures: list[Figure]
    tensors: dict[str, float]
    """How far each tensor of the last checkpoint is from one process's. A moment shows its weight's gradient alone."""

    @property
    def agrees(self) -> bool:
        figures_agree = all(figure.difference <= TOLERANCE for figure in self.figures)
        return figures_agree and all(distance <= TENSOR_TOLERANCE for distance in self.tensors.values())


def shrink(config: Config, steps: int) -> Config:
    """The same layout, layers, memory and optimizer around a tiny float32 model."""
    config = without_data(config)
    check_new_run(config)
    layout, job = Layout.from_config(config), config.to_mapping(stated_only=True)
    chunked = config.training.tbptt_chunk_size is not None
    length = _TOKENS * layout.context * (layout.model if layout.sequence else 1)
    model = miniature(config.model_settings, layout.model, layout.stage_size)
    small = {key: job[key] for key in _KEPT if key in job} | {
        "model": {"model_config": model | {"seq_length": length * (1 + chunked)}},
        "train_dataset": {"data_loader": {"type": "MockDataLoader"}},
        "lr_schedule": {"type": "ConstantWarmUpLR", "learning_rate": 1e-2, "warmup_steps": 0},
        "generation": {"sample_after_training": False},
        "training": {key: value for key, value in job.get("training", {}).items() if key in _TRAINING_KEYS},
    }
    overrides: dict[str, Any] = {
        "model.model_config.compute_dtype": "float32",
        "model.model_config.fused_kernels": fused_kernels(config),
        "runner_config": {"batch_size": min(config.runner_config.batch_size, _ROWS), "max_steps": steps},
        # With the usual eps, Adam would turn rounding errors in tiny gradients into whole steps.
        "optimizer.eps": 1e-3,
        "callbacks.CheckpointMonitor.remove_redundancy": config.checkpoint_monitor.remove_redundancy,
    }
    if layout.optimizer:
        overrides["parallel.parallel_optimizer_config.parallel_optimizer_threshold"] = 0
    if layout.stages > 1:
        overrides["parallel_config.micro_batch_num"] = min(layout.micro_batches, 2 * layout.stages)
        overrides["parallel.pipeline_config.cache.transport_dtype"] = "auto"
    else:
        overrides["runner_config.gradient_accumulation_steps"] = min(config.micro_batches, 2)
    if layout.size > 1 and not is_partitioned(config, layout):
        overrides["parallel.parallel_mode"] = "data_parallel"
    if chunked:
        overrides["training.tbptt_chunk_size"] = length
    if config.training.tbptt_persist_across_steps:
        overrides["training.min_logical_block_size"] = 4 * length
    return parse_config(small, overrides)


def check_memory(layout: Layout) -> None:
    needed, installed = (layout.size + 1) * _RANK_BYTES, machine_bytes()
    if needed > installed:
        raise ConfigError(
            f"{layout.size} CPU ranks need about {needed / 2**30:.0f} GiB, and this machine has "
            f"{installed / 2**30:.0f}. Rehearse with fewer replicas: --parallel_config.data_parallel 2."
        )


def rehearse(small: Config, folder: Path, strict: bool = False) -> Comparison:
    """Trains `small` under its layout and alone, in two folders under `folder`."""
    on_ranks = small.replace(output_dir=folder / "ranks")
    alone = small.replace(output_dir=folder / "alone", use_parallel=False)
    environment = {"DRAGON_CLUSTER_STRICT": "1"} if strict else {}
    tasks = rank_tasks(partial(run, on_ranks), Layout.from_config(small).size, folder / "logs", **environment)
    run_together([*tasks, Task("the single process", partial(run, alone), folder / "logs" / "alone.log")])
    return compare(on_ranks.output_dir, alone.output_dir)


def compare(folder: Path, reference: Path) -> Comparison:
    """Two finished runs, on the steps that the first one has logged."""
    ours, theirs = _figures(folder), _figures(reference)
    saved, expected = open_checkpoint(folder), open_checkpoint(reference)

    def distance(name: str) -> float:
        values = expected.read(name)
        return float(np.linalg.norm(saved.read(name) - values) / (np.linalg.norm(values) or 1))

    figures = [Figure(name, value, theirs[name]) for name, value in ours.items()]
    return Comparison(figures, {name: distance(name) for name in expected.tensors})


def _figures(folder: Path) -> dict[str, float]:
    names = {("train", "loss"): "loss", ("train", "grad_norm"): "gradient norm", ("valid", "loss"): "validation loss"}
    return {
        f"step {record['step']} {name}": math.nan if record[key] is None else float(record[key])
        for record in read_metrics(folder)
        for (split, key), name in names.items()
        if record["split"] == split
    }
