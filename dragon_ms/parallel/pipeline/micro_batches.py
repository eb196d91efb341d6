"""How a pipeline's graph takes its micro-batches from one input.

MindSpore's own way is to gather all ranks' rows and slice those, which would scramble the segments of context
parallelism. Here micro-batches lie side by side along the tokens, so each rank's rows stay its own.
"""

import numpy as np
from mindspore import Tensor, nn, ops

from dragon_ms.parallel.layout import Layout


def side_by_side(array: np.ndarray, layout: Layout) -> np.ndarray:
    """[M * B, T] to [B, M * T]."""
    return np.concatenate(np.split(array, layout.micro_batches), axis=1)


class _MicroBatch(nn.Cell):
    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self.count = layout.micro_batches
        self.take = ops.StridedSlice().shard(((layout.data * layout.context, 1),))

    def construct(self, index: int, *columns: Tensor) -> tuple[Tensor, ...]:
        rows, length = columns[0].shape[0], columns[0].shape[1] // self.count
        return tuple([self.take(c, (0, index * length), (rows, (index + 1) * length), (1, 1)) for c in columns])


class Pipeline(nn.PipelineCell):
    """Gives the sum of the micro-batches' losses on the last stage."""

    def __init__(self, loss: nn.Cell, layout: Layout) -> None:
        super().__init__(loss, layout.micro_batches)
        self.micro_inputs = nn.CellList([_MicroBatch(layout) for _ in range(layout.micro_batches)])
