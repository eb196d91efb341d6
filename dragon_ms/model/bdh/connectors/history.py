"""Which of the earlier layers' contributions an attention residual sees, and which tensors carry them.

Entry 0 of the history is the embedding, and entry i is what layer i - 1 added to the stream. Layer l has entries
0 to l, and their sum is its input. A span is a range of entries, and stands for their sum.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from dragon_ms.config.model.connectors import AttentionResidual, BlockAttentionResidual, DepthAttention


@dataclass(frozen=True)
class History:
    recent: int | None  # entries that are seen one by one; None for all
    block_size: int = 1
    block_count: int | None = 0  # blocks of older entries that are seen; None for all

    @classmethod
    def of(cls, table: DepthAttention) -> "History":
        if isinstance(table, AttentionResidual):
            return cls(table.history_window)
        assert isinstance(table, BlockAttentionResidual)
        size = table.layers_per_block
        return cls(table.intra_block_history_window or size, size, table.block_history_window)

    def _older(self, layer: int) -> int:
        return max(layer + 1 - self.recent, 0) if self.recent else 0

    def blocks(self, layer: int) -> list[range]:
        older = self._older(layer)
        blocks = [range(start, min(start + self.block_size, older)) for start in range(0, older, self.block_size)]
        return blocks if self.block_count is None else blocks[max(len(blocks) - self.block_count, 0) :]

    def candidates(self, layer: int) -> list[range]:
        """The spans that `layer` attends to, oldest first. Later layers need nothing else of its history."""
        return self.blocks(layer) + entries(self._older(layer), layer + 1)


def entries(start: int, stop: int) -> list[range]:
    return [range(index, index + 1) for index in range(start, stop)]


def parts_of(wanted: Sequence[range], held: Sequence[range]) -> tuple[tuple[int, ...], ...]:
    """For each wanted span, the places of the held spans that add up to it."""
    return tuple(tuple(i for i, part in enumerate(held) if part.start in span) for span in wanted)
