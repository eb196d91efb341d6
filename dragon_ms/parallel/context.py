"""Context parallelism: ranks share each sequence, and exchange only the states at the borders of their segments.

The host folds segments into rows, in the order replica, segment, sample, so that the rest of the model sees nothing
but more rows. Here they are unfolded to [replica, to segment, from segment, sample, ...].
"""

from __future__ import annotations

import math

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops
from mindspore.ops.auto_generate import SumExt

from dragon_ms.config import BDHSettings
from dragon_ms.config.model.core import Memory
from dragon_ms.config.model.specs import StateSpec
from dragon_ms.model.state import LayerState
from dragon_ms.ops.core.axes import over
from dragon_ms.parallel.layout import Layout
from dragon_ms.parallel.sharding import Mesh


class EmptyState(nn.Cell):
    """Zeros grown one axis at a time from a value for each row. A constant would be made whole before it is sliced."""

    def __init__(self, spec: StateSpec) -> None:
        super().__init__()
        self.column = (-1,) + (1,) * len(spec.sizes)
        self.factors = nn.CellList([_Grow(spec, axis) for axis in range(1, len(spec.axes))])

    def construct(self, rows: Tensor) -> Tensor:
        state = rows.reshape(self.column)
        for factor in self.factors:
            state = factor(state)
        return state


class _Grow(nn.Cell):
    def __init__(self, spec: StateSpec, axis: int) -> None:
        super().__init__()
        rank = len(spec.axes)
        self.zeros = Tensor(np.zeros([size if i == axis else 1 for i, size in enumerate(spec.shape(1))]), ms.float32)
        grown, added = spec.axes[:axis].ljust(rank, "_"), ("_" * axis + spec.axes[axis]).ljust(rank, "_")
        self.multiply = over(ops.Mul(), grown, added)

    def construct(self, state: Tensor) -> Tensor:
        return self.multiply(state, self.zeros)


class Exchange(nn.Cell):
    """Each segment's first state: the sum of the segments' last states, each times its link."""

    def __init__(self, spec: StateSpec, layout: Layout, link_axes: str) -> None:
        super().__init__()
        mesh, own = Mesh(layout), spec.axes[1:]
        self.unfolded = (layout.data, 1, layout.context, -1, *spec.sizes.values())
        self.weigh = ops.Mul().shard((mesh.unfolded("R_S_" + own), mesh.unfolded(link_axes.ljust(4 + len(own), "_"))))
        self.sum = SumExt().shard((mesh.unfolded("R_S_" + own),))
        self.keep_own = ops.Mul().shard((mesh.unfolded("RS_" + own), mesh.unfolded("")))

    def construct(self, last: Tensor, links: Tensor) -> Tensor:
        links = links.reshape(links.shape + (1,) * (len(self.unfolded) - links.ndim))
        first = self.sum(self.weigh(last.reshape(self.unfolded), links), (2,), False)
        return self.keep_own(first, 1.0).reshape(last.shape)


class DecayLinks(nn.Cell):
    """What is left of a segment's last state where a later one starts: [R, S, S, B, H].

    `log_decay` is each head's, a token. Without it, a call brings each segment's own total, [rows, H].
    """

    def __init__(self, log_decay: tuple[float, ...] | None, length: int, layout: Layout) -> None:
        super().__init__()
        mesh, segments = Mesh(layout), layout.context
        to, source, crossed = np.ogrid[:segments, :segments, :segments]
        between = (source < crossed) & (crossed < to)
        tokens = between.sum(2, keepdims=True) * (length // segments)
        decay = np.exp(tokens * np.array(log_decay or 0.0)) * (source < to)
        self.decay = Tensor(decay[None, :, :, None, :], ms.float32)
        self.between = Tensor(between[None, :, :, :, None], ms.float32)
        self.unfolded = (layout.data, 1, 1, segments, -1)
        self.pick = ops.Mul().shard((mesh.unfolded("R__S_"), mesh.unfolded("___S_")))
        self.count = SumExt().shard((mesh.unfolded("R__S_"),))
        self.is_clear = ops.Equal().shard((mesh.unfolded("R_S__"), mesh.unfolded("")))
        self.to_float = ops.Cast().shard((mesh.unfolded("R_S__"),))
        self.mask = ops.Mul().shard((mesh.unfolded("R_S__"), mesh.unfolded("__S_h" if log_decay else "__S__")))
        self.exp = ops.Exp().shard((mesh.unfolded("R_S__"),))
        self.fade = ops.Mul().shard((mesh.unfolded("R_S__"), mesh.unfolded("R_S__")))

    def crossed(self, values: Tensor) -> Tensor:
        """The sums of [rows, ...] over the segments between each two, [R, S, S, the rest]."""
        return self.count(self.pick(values.reshape(self.unfolded), self.between), (3,), False)

    def construct(self, reset_counts: Tensor, totals: Tensor | None) -> Tensor:
        resets = self.crossed(reset_counts)
        clear = self.to_float(self.is_clear(resets.reshape((*resets.shape, 1)), 0.0), ms.float32)
        links = ops.stop_gradient(self.mask(clear, self.decay))
        return (
            links if totals is None else self.fade(links, self.exp(self.crossed(totals).reshape((*resets.shape, -1))))
        )


class SegmentedMemory(nn.Cell):
    """Runs `memory` from an empty state to find each segment's last state, and again from its true first one.

    If the memory declares its `log_decay`, or its Cell has `log_decay_over`, one exchange reaches every later segment.
    Any other memory passes its state on to the next segment only, and runs once for each segment that it remembers.
    """

    def __init__(self, memory: nn.Cell, declared: Memory, settings: BDHSettings, layout: Layout) -> None:
        super().__init__(auto_prefix=False)
        self.memory, specs, log_decay = memory, declared.state(settings), declared.log_decay(settings)
        length, segments = settings.seq_length, layout.context
        self.decays_by_token = log_decay is None and segments > 2 and hasattr(memory, "log_decay_over")
        is_linear = log_decay is not None or self.decays_by_token
        self.rounds = 1 if is_linear else min(math.ceil((declared.window or length) * segments / length), segments - 1)
        self.decay_links = DecayLinks(log_decay, length, layout) if is_linear else None
        self.next_only = Tensor(np.eye(layout.context, k=-1)[None], ms.float32)
        self.empty = nn.CellList([EmptyState(spec) for spec in specs])
        self.exchanges = nn.CellList([Exchange(spec, layout, "R_S_h" if is_linear else "__S") for spec in specs])
        self.to_float, self.count = over(ops.Cast(), "b_"), over(ops.ReduceSum(), "b_")

    def construct(
        self, x: Tensor, u: Tensor, state: None, positions: Tensor, resets: Tensor, lengths: Tensor
    ) -> tuple[Tensor, None]:
        reset_counts = self.count(self.to_float(resets, ms.float32), 1)
        totals = self.memory.log_decay_over(u) if self.decays_by_token else None
        links = self.next_only if self.decay_links is None else self.decay_links(reset_counts, totals)
        first: LayerState = tuple([ops.stop_gradient(empty(reset_counts)) for empty in self.empty])
        for _ in range(self.rounds):
            last = self.memory(x, u, first, positions, resets, lengths)[1]
            first = tuple([self.exchanges[i](last[i], links) for i in range(len(last))])
        return self.memory(x, u, first, positions, resets, lengths)[0], None
