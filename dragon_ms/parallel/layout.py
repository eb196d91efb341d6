"""How a job is laid over its ranks, and why it cannot be. Ranks count through model, context, data, then stage."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from dragon_ms.config import Config
from dragon_ms.errors import ConfigError
from dragon_ms.parallel.pipeline import Partition

MESH_KEYS = ("data_parallel", "model_parallel", "context_parallel", "pipeline_stage")
_SUGGESTIONS = 3


class Place(NamedTuple):
    """A rank's coordinates."""

    stage: int
    replica: int
    segment: int
    shard: int


@dataclass(frozen=True)
class Layout:
    """A checked layout. A job without `use_parallel` has the layout of one process, and keeps its global batch."""

    partition: Partition
    data: int = 1
    context: int = 1
    model: int = 1
    micro_batches: int = 1
    """A replica's passes in a step."""
    by_heads: bool = False
    sequence: bool = False
    vocabulary: bool = False
    optimizer: bool = False
    semi_auto: bool = False
    """Whether the settings ask for MindSpore's partitioner, rather than for whole replicas."""
    scheduler: str = "1f1b"
    recomputed: frozenset[int] = frozenset()
    selectively_recomputed: frozenset[int] = frozenset()

    @classmethod
    def from_config(cls, config: Config, workers: int | None = None) -> Layout:
        """Raises a ConfigError, with the nearest layouts that would work, if this one cannot run on `workers`."""
        faults = list(_faults(config, workers)) if config.use_parallel else []
        if faults:
            raise ConfigError("\n".join([*faults, *_advice(config, workers)]))
        partition, recompute = _partition(config), config.recompute_config
        recomputed = partition.select("recompute_config.recompute", recompute.recompute)
        selected = partition.select("recompute_config.select_recompute", recompute.select_recompute) - recomputed
        if not config.use_parallel:
            return cls(
                Partition.cut(config.model_settings.n_layer, 1, 1),
                micro_batches=config.global_batch_size // config.runner_config.batch_size,
                recomputed=recomputed,
                selectively_recomputed=selected,
            )
        mesh, split = config.parallel_config, config.parallel_config.model_parallel > 1
        return cls(
            partition,
            mesh.data_parallel,
            mesh.context_parallel,
            mesh.model_parallel,
            config.micro_batches,
            by_heads=split and mesh.model_parallel_axis == "heads",
            sequence=split and mesh.use_seq_parallel,
            vocabulary=split and config.splits_vocabulary,
            optimizer=config.parallel.enable_parallel_optimizer and _size(config) > mesh.pipeline_stage,
            semi_auto=config.parallel.parallel_mode == "semi_auto_parallel" and _size(config) > 1,
            scheduler=config.parallel.pipeline_config.pipeline_scheduler,
            recomputed=recomputed,
            selectively_recomputed=selected,
        )

    @property
    def is_scheduled(self) -> bool:
        """Whether one of MindSpore's schedulers orders the pipeline. Plain 1F1B comes without."""
        return self.stages > 1 and (self.partition.interleave > 1 or self.scheduler != "1f1b")

    @property
    def stages(self) -> int:
        return self.partition.stages

    @property
    def stage_size(self) -> int:
        return self.data * self.context * self.model

    @property
    def size(self) -> int:
        return self.stages * self.stage_size

    @property
    def model_axis(self) -> str:
        """The logical axis that model parallelism splits."""
        return "h" if self.by_heads else "n"

    @property
    def is_plain_data_parallel(self) -> bool:
        return self.size == self.data and not self.optimizer

    def place(self, rank: int) -> Place:
        rest, shard = divmod(rank, self.model)
        rest, segment = divmod(rest, self.context)
        return Place(*divmod(rest, self.data), segment, shard)

    def peers_across_stages(self, rank: int) -> list[int]:
        """The ranks that hold this rank's slices of the shared weights, one on each stage."""
        return list(range(rank % self.stage_size, self.size, self.stage_size))

    def describe(self) -> str:
        sizes = {"data": self.data, "context": self.context, "heads" if self.by_heads else "neurons": self.model}
        parts = [f"{name} {size}" for name, size in (sizes | {"pipeline": self.stages}).items() if size > 1]
        extras = {
            f"{self.partition.interleave} chunks a stage": self.partition.interleave > 1,
            f"the {self.scheduler} schedule": self.stages > 1 and self.scheduler != "1f1b",
            "sequence parallel": self.sequence,
            "vocabulary parallel": self.vocabulary,
            "optimizer parallel": self.optimizer,
            f"{len(self.recomputed)} layers recomputed": self.recomputed,
            f"{len(self.selectively_recomputed)} layers partly recomputed": self.selectively_recomputed,
        }
        mesh = f"{self.size} ranks: {' x '.join(parts)}" if parts else "one process"
        return ", ".join([mesh, *(text for text, applies in extras.items() if applies)])


def _size(config: Config) -> int:
    return math.prod(getattr(config.parallel_config, key) for key in MESH_KEYS)


def _interleave(config: Config) -> int:
    applies = config.parallel_config.pipeline_stage > 1 and config.parallel.pipeline_config.pipeline_interleave
    return config.model_settings.pp_interleave_num if applies else 1


def _partition(config: Config) -> Partition:
    model = config.model_settings
    return Partition.cut(model.n_layer, config.parallel_config.pipeline_stage, _interleave(config), model.offset)


def _faults(config: Config, workers: int | None) -> Iterator[str]:
    """What is wrong with the sizes of the mesh."""
    mesh, size = config.parallel_config, _size(config)
    if workers is not None and workers != size:
        sizes = " x ".join(f"{key} {getattr(mesh, key)}" for key in MESH_KEYS)
        started = "one process was started" if workers == 1 else f"{workers} were started"
        yield (
            f"parallel_config needs {size} worker{'s' * (size > 1)} ({sizes}), but {started}. Launch with "
            f"`msrun --worker_num {size} --local_worker_num {size} --join True`, or change the layout."
        )
    if config.parallel.parallel_mode == "data_parallel" and (
        size > mesh.data_parallel or config.parallel.enable_parallel_optimizer
    ):
        yield "parallel.parallel_mode 0 keeps whole replicas; set it to 1 to split the model or the optimizer."
    sharers = config.parallel.parallel_optimizer_config.optimizer_weight_shard_size
    if config.parallel.enable_parallel_optimizer and sharers < 1 and sharers != -1:
        yield f"optimizer_weight_shard_size is {sharers}; set it to a number of ranks, or to -1 for all replicas."
    if mesh.model_parallel > 1:
        yield from _model_faults(config)
    length, segments = config.model_settings.seq_length, mesh.context_parallel
    if length % segments:
        yield f"seq_length {length} does not divide by context_parallel {segments}."
    if mesh.pipeline_stage > 1:
        layers, chunks = config.model_settings.n_layer, mesh.pipeline_stage * _interleave(config)
        if layers < chunks:
            yield f"n_layer {layers} is too few for the {chunks} chunks of pipeline_stage x pp_interleave_num."
        if mesh.micro_batch_num < mesh.pipeline_stage:
            yield (
                f"micro_batch_num {mesh.micro_batch_num} cannot fill {mesh.pipeline_stage} stages; "
                f"set it to {mesh.pipeline_stage} or more."
            )
    if config.training.tbptt_chunk_size is not None and mesh.pipeline_stage * segments > 1:
        yield "training.tbptt_chunk_size works with data and model parallelism, not with stages or context_parallel."


def _model_faults(config: Config) -> Iterator[str]:
    mesh, model = config.parallel_config, config.model_settings
    ways = mesh.model_parallel
    yield from model.split_faults(ways, mesh.model_parallel_axis == "heads")
    if not mesh.vocab_emb_dp and (model.vocab_size or 0) % ways:
        yield f"vocab_size {model.vocab_size} does not divide by model_parallel {ways}; set vocab_emb_dp: True."
    if mesh.use_seq_parallel:
        length = model.seq_length // mesh.context_parallel
        piece = math.gcd(length, config.training.tbptt_chunk_size or length)
        if piece % ways:
            yield f"use_seq_parallel splits pieces of {piece} tokens, which do not divide by model_parallel {ways}."


def _advice(config: Config, workers: int | None) -> list[str]:
    """The working meshes for these workers that differ least from the one asked for."""
    mesh, workers = config.parallel_config, workers or _size(config)
    if workers == 1:
        return ["To run the same global batch in one process, pass --use_parallel False."]
    asked = [getattr(mesh, key) for key in MESH_KEYS]
    divisors = [ways for ways in range(1, workers + 1) if workers % ways == 0]

    def distance(sizes: tuple[int, ...]) -> tuple[int, float]:
        ratios = [abs(math.log(new / old)) for new, old in zip(sizes, asked, strict=True)]
        return sum(map(bool, ratios)), sum(ratios[1:])  # data parallelism is the cheapest to change

    others = (sizes for sizes in itertools.product(divisors, repeat=3) if workers % math.prod(sizes) == 0)
    meshes = sorted(((workers // math.prod(sizes), *sizes) for sizes in others), key=distance)
    working = list(itertools.islice(filter(None, (_working(config, sizes) for sizes in meshes)), _SUGGESTIONS))
    return [f"The nearest layouts that work on {workers} workers:", *working] if working else []


def _working(config: Config, sizes: tuple[int, ...]) -> str | None:
    """The flags that select this mesh, if it works."""
    mesh, changes = config.parallel_config, dict(zip(MESH_KEYS, sizes, strict=True))
    if changes["pipeline_stage"] > 1:
        changes["micro_batch_num"] = max(mesh.micro_batch_num, changes["pipeline_stage"])
    candidate = config.replace(parallel_config=mesh.replace(**changes))
    if any(_faults(candidate, None)):
        return None
    try:
        Layout.from_config(candidate)
    except ConfigError:  # offset or recompute is written for another number of stages
        return None
    return "  " + " ".join(f"--parallel_config.{k} {v}" for k, v in changes.items() if v != getattr(mesh, k))
