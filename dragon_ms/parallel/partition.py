"""Which layers a pipeline stage holds and which are recomputed, by MindFormers' rules.

The layers are cut into V x P chunks, for V chunks on each of P stages. Tables are indexed [v][p], and layers fill
them in reading order: [0][0], [0][1], ..., [1][0], ...
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from dragon_ms.errors import ConfigError

Table = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Partition:
    """The number of layers in each chunk."""

    sizes: Table

    @classmethod
    def cut(cls, layers: int, stages: int, interleave: int, offset: Any = 0) -> Partition:
        """An even share for every chunk, plus its `offset`."""
        chunks = stages * interleave
        if layers < chunks:
            raise ConfigError(f"{layers} layers cannot fill {_describe(stages, interleave)}")
        share, spare = divmod(layers, chunks)
        even = _table([int(index < spare) for index in range(chunks)], stages)
        fix = f"try offset: {_as_written(even)}"
        if isinstance(offset, int):
            offset = (offset,) * stages
        if not _is_nested(offset):
            offset = (offset,) * interleave
        _check_shape("model_config.offset", offset, stages, interleave, fix)
        added = sum(map(sum, offset))
        if added != spare:
            raise ConfigError(
                f"model_config.offset adds {added} layers, but {layers} layers in {_describe(stages, interleave)} "
                f"leave {spare} over; {fix}"
            )
        if share + min(map(min, offset)) < 1:
            raise ConfigError(f"model_config.offset leaves a chunk without layers; {fix}")
        return cls(tuple(tuple(share + extra for extra in row) for row in offset))

    @property
    def stages(self) -> int:
        return len(self.sizes[0])

    @property
    def interleave(self) -> int:
        return len(self.sizes)

    @property
    def chunks(self) -> list[range]:
        """Each chunk's layers, in the order that a token meets them."""
        ends = list(accumulate(size for row in self.sizes for size in row))
        return [range(start, end) for start, end in zip([0, *ends], ends, strict=False)]

    @property
    def stage_of_layer(self) -> list[int]:
        return [index % self.stages for index, chunk in enumerate(self.chunks) for _ in chunk]

    def chunks_of(self, stage: int) -> list[range]:
        return self.chunks[stage :: self.stages]

    def select(self, key: str, counts: Any) -> frozenset[int]:
        """The layers that a recompute setting names: the first so many of each chunk."""
        if isinstance(counts, bool):
            return frozenset(layer for chunk in self.chunks for layer in chunk if counts)
        fix = f"write True, False, a count for each stage, or a table such as {[list(row) for row in self.sizes]}"
        if not _is_nested(counts):  # a stage's count is spread over its chunks, the earlier ones taking the remainder
            counts = [[(count + v) // self.interleave for count in counts] for v in reversed(range(self.interleave))]
        _check_shape(key, counts, self.stages, self.interleave, fix)
        flat = [count for row in counts for count in row]
        return frozenset(layer for chunk, count in zip(self.chunks, flat, strict=True) for layer in chunk[:count])

    def bubble(self, micro_batches: int) -> float:
        """The share of a step in which a stage waits, if chunks take equally long."""
        return (self.stages - 1) / (self.interleave * micro_batches + self.stages - 1)


def _is_nested(values: Any) -> bool:
    return bool(values) and not isinstance(values[0], int)


def _table(flat: list[int], stages: int) -> list[list[int]]:
    return [flat[start : start + stages] for start in range(0, len(flat), stages)]


def _as_written(table: list[list[int]]) -> object:
    if not any(map(any, table)):
        return 0
    return table[0] if len(table) == 1 else table


def _describe(stages: int, interleave: int) -> str:
    stage_count = f"{stages} stage{'s' * (stages > 1)}"
    return stage_count if interleave == 1 else f"{stage_count} of {interleave} chunks"


def _check_shape(key: str, table: Any, stages: int, interleave: int, fix: str) -> None:
    if len(table) != interleave or any(len(row) != stages for row in table):
        raise ConfigError(f"{key} has the wrong shape for {_describe(stages, interleave)}; {fix}")
