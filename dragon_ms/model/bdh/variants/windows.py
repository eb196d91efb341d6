"""Windows of `size` absolute positions, as the tokens of one call meet them.

Rows stand at different positions, so each row's tokens are sorted into slots: slot k holds those that follow k
closed windows. A call of T tokens closes at most ceil(T / size) windows, and one more slot stays open.
"""

from collections.abc import Sequence

import mindspore as ms
from mindspore import Tensor, nn, ops

from dragon_ms.config.model.specs import StateSpec
from dragon_ms.model.bdh.row_ops import RowOps
from dragon_ms.model.bdh.variants.copies import FastSteps
from dragon_ms.model.language_model import TokenMetadata
from dragon_ms.model.state import LayerState
from dragon_ms.ops.core.sequence import TokenFlags, counting

Slots = dict[str, Tensor]
"""Flags in float32, for S slots. A dict, because a compiled graph takes no NamedTuple:

summed [B, S, T]    the tokens that add to the slot's sum
inherits [B, S, 1]  whether the sum carried into the call does too
readers [B, S, T]   the tokens that see what the earlier slots left: all that precede the slot's first reset
closer [B, S, T]    the token that closes the slot, if any
cleared [B, S, 1]   whether the slot holds a reset
is_open [B, S, 1]   whether the call ends in it
"""


class Windows(nn.Cell):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.size, self.flags, self.rows = size, TokenFlags(), RowOps("b__")

    def construct(self, positions: Tensor, resets: Tensor, lengths: Tensor) -> Slots:
        rows, (batch, length) = self.rows, positions.shape
        row, number = (batch, 1, length), -counting((length + self.size - 1) // self.size + 1).reshape(1, -1, 1)
        real, starts = self.flags(resets, lengths)
        real, starts = real.reshape(row), starts.reshape(row)
        phase = rows.floats(rows.modulo(positions.reshape(row), self.size))
        closes = rows.multiply(real, rows.zeros_of(rows.plus(phase, 1.0 - self.size)))
        member = rows.zeros_of(rows.shift(rows.subtract(rows.running_sum(closes, 2), closes), number))

        # A sum starts again at a reset, and where positions start again before its window has closed.
        run = rows.running_sum(rows.add(starts, rows.multiply(real, rows.zeros_of(phase))), 2)
        last_run = rows.largest(rows.multiply(member, run), 2)
        summed = rows.multiply(rows.multiply(member, real), rows.equal(run, last_run))
        inherits = rows.zeros_of(rows.shift(last_run, -number))

        reset_counts = rows.sum(rows.multiply(member, starts), 2)
        earlier_resets = rows.subtract(rows.running_sum(reset_counts, 1), reset_counts)
        readers = rows.multiply(member, rows.equal(rows.running_sum(starts, 2), earlier_resets))
        cleared, is_open = (
            rows.one_minus(rows.zeros_of(reset_counts)),
            rows.zeros_of(rows.shift(rows.sum(closes, 2), number)),
        )
        fixed = ops.stop_gradient
        return {
            "summed": fixed(summed),
            "inherits": fixed(inherits),
            "readers": fixed(readers),
            "closer": fixed(rows.multiply(member, closes)),
            "cleared": fixed(cleared),
            "is_open": fixed(is_open),
        }


class WindowedLayer(nn.Cell):
    """A layer with a memory of windows around `inner`. Its tensors follow those of `inner` in the layer's state.

    Under fast steps a window sums each token's last pass, and all passes read the same value.
    """

    def __init__(self, inner: nn.Cell, specs: Sequence[StateSpec], size: int, fast_steps: int) -> None:
        super().__init__()
        self.inner, self.size, self.windows, self.rows = inner, size, Windows(size), RowOps("b__")
        self.fast_steps = FastSteps(fast_steps) if fast_steps > 1 else None
        self.shapes = tuple(spec.shape(1)[1:] for spec in specs)

    def by_token(self, u: Tensor, tokens: TokenMetadata) -> tuple[Tensor, TokenMetadata]:
        if self.fast_steps is None:
            return u, tokens
        return self.fast_steps.last_pass(u), self.fast_steps.undo(tokens)

    def split_state(self, state: LayerState | None, lengths: Tensor) -> tuple[LayerState | None, LayerState]:
        """The state of `inner`, and our own as tensors [B, 1, width]."""
        batch, count = lengths.shape[0], len(self.shapes)
        if state is not None:
            return state[:-count], tuple([tensor.reshape(batch, 1, -1) for tensor in state[-count:]])
        rows = self.rows.floats(lengths.reshape(batch, 1, 1))  # the partitioner would not slice a constant
        zeros = [self.rows.scale(rows, ops.zeros((1, 1, shape[2]), ms.float32)) for shape in self.shapes]
        return None, tuple([ops.stop_gradient(tensor) for tensor in zeros])

    def joined_state(self, inner: LayerState | None, own: LayerState) -> LayerState | None:
        if inner is None:
            return None
        return inner + tuple([own[i].reshape((-1, *self.shapes[i])) for i in range(len(own))])

    def sums(self, values: Tensor, carried: Tensor, slots: Slots) -> tuple[Tensor, Tensor]:
        """Each slot's sum [B, S, F] of `values` [B, T, F], and the sum to carry on."""
        summed, inherits, is_open = slots["summed"], slots["inherits"], slots["is_open"]
        sums = self.rows.add(self.rows.product(summed, values), self.rows.multiply(inherits, carried))
        return sums, self.rows.transposed_product(is_open, sums)

    def add_recalled(self, u: Tensor, before: Tensor, scale: float, slots: Slots) -> Tensor:
        """Adds to each token its share of what the memory held before the token's slot, [B, S, D]."""
        recalled = self.rows.transposed_product(slots["readers"], self.rows.times(before, scale))
        return self.rows.add(u, recalled if self.fast_steps is None else self.fast_steps.repeat(recalled))
