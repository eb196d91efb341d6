"""How much of a write survives to a later read, given decay, document resets and padding."""

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from dragon_ms.ops.core.axes import over
from dragon_ms.ops.core.linear_scan import FORGET, LogDecays
from dragon_ms.ops.core.sequence import Span, TokenFlags

ROWS, HEADS = "_b___", "hb___"


class ChunkLinks(nn.Cell):
    """The four sets of factors of chunked attention, for K chunks of C tokens and their K + 1 borders.

    A moment is a pair: its clock, the real tokens before it, and its document, the resets up to it. Two moments are
    linked by decay ** (their clocks' difference) if their documents agree, and not at all otherwise.
    """

    def __init__(self, log_decay: tuple[float, ...]) -> None:
        super().__init__()
        self.log_decay = Tensor(np.reshape(log_decay, (-1, 1, 1, 1, 1)), ms.float32)
        self.to_float, self.cumulate = over(ops.Cast(), ROWS), over(ops.CumSum(), "b_")
        self.is_real, self.stop_clock = over(ops.Less(), "_____", ROWS), over(ops.Minimum(), "_____", ROWS)
        self.multiply, self.subtract = over(ops.Mul(), ROWS, ROWS), over(ops.Sub(), ROWS, ROWS)
        self.equal, self.not_negative = over(ops.Equal(), ROWS, ROWS), over(ops.ReLU(), ROWS)
        self.order, self.sum = over(ops.Mul(), ROWS, "_____"), over(ops.ReduceSum(keep_dims=True), ROWS)
        self.prepend = over(ops.Concat(2), ROWS, ROWS)
        self.take = over(ops.StridedSlice(), ROWS)
        self.rate, self.exp = over(ops.Mul(), ROWS, "h____"), over(ops.Exp(), HEADS)
        self.mask = over(ops.Mul(), HEADS, ROWS)

    def link(self, early: tuple[Tensor, Tensor], late: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        """The decay between two broadcast sets of moments, and whether they share a document."""
        age = self.not_negative(self.subtract(late[0], early[0]))  # masked before the power, which could overflow
        return self.exp(self.rate(age, self.log_decay)), self.to_float(self.equal(late[1], early[1]), ms.float32)

    def borders(self, moments: tuple[Tensor, Tensor], first: int, count: int) -> tuple[Tensor, Tensor]:
        begin, end, step = (0, 0, first, 0, 0), (1, moments[0].shape[1], first + count, 1, 1), (1, 1, 1, 1, 1)
        return self.take(moments[0], begin, end, step), self.take(moments[1], begin, end, step)

    def construct(self, resets: Tensor, lengths: Tensor, chunks: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """within [H, B, K, C, C], write and read [H, B, K, C, 1], and across [H, B, K + 1, K + 1]."""
        rows, size = resets.shape[0], resets.shape[1] // chunks
        column, row = (1, rows, chunks, size, 1), (1, rows, chunks, 1, size)
        length = self.to_float(lengths.reshape(1, rows, 1, 1, 1), ms.float32)
        index = Tensor(np.arange(chunks * size).reshape(1, 1, chunks, size, 1), ms.float32)
        real = self.to_float(self.is_real(index, length), ms.float32)
        starts = self.multiply(self.to_float(resets.reshape(column), ms.float32), real)
        token = self.stop_clock(index, length), self.cumulate(starts.reshape(rows, -1), 1).reshape(column)

        per_chunk = self.sum(starts, 3)
        first = self.borders((per_chunk, per_chunk), 0, 1)[0]  # the partitioner would not slice a constant here
        per_chunk = self.prepend((self.subtract(first, first), per_chunk))
        border_index = Tensor(size * np.arange(chunks + 1).reshape(1, 1, -1, 1, 1), ms.float32)
        border_documents = self.cumulate(per_chunk.reshape(rows, -1), 1).reshape(per_chunk.shape)
        border = self.stop_clock(border_index, length), border_documents

        decay, same = self.link((token[0].reshape(row), token[1].reshape(row)), token)
        earlier = Tensor(np.tri(size, k=-1).reshape(1, 1, 1, size, size), ms.float32)
        within = self.mask(decay, self.order(self.multiply(same, real.reshape(row)), earlier))
        decay, same = self.link(token, self.borders(border, 1, chunks))
        write = self.mask(decay, self.multiply(same, real))
        decay, same = self.link(self.borders(border, 0, chunks), token)
        read = self.mask(decay, same)
        sources = (1, rows, 1, chunks + 1, 1)
        decay, same = self.link((border[0].reshape(sources), border[1].reshape(sources)), border)
        not_later = Tensor(np.tri(chunks + 1).reshape(1, 1, chunks + 1, chunks + 1, 1), ms.float32)
        across = self.mask(decay, self.order(same, not_later))
        return within, write, read, across.reshape(across.shape[:4])


@ops.constexpr
def _from_diagonal(size: int) -> Tensor:
    return Tensor(np.tri(size), ms.float32)


class GatedLinks(nn.Cell):
    """The same four sets from gates by token. Each exponent is a sum, so a shut gate costs the others no precision."""

    def __init__(self) -> None:
        super().__init__()
        tokens, flags = "hb__", "_b__"
        self.flags, self.sums = TokenFlags(), LogDecays("hb_")
        self.pick, self.fit_totals = Span(tokens, 2), Span(tokens, 2)
        self.scale, self.shift = over(ops.Mul(), flags, ""), over(ops.Sub(), flags, "")
        self.mask, self.hide = over(ops.Mul(), tokens, flags), over(ops.Add(), tokens, flags)
        self.add, self.exp = over(ops.Add(), tokens, tokens), over(ops.Exp(), tokens)
        self.add_writes, self.hide_reads = over(ops.Add(), HEADS, HEADS), over(ops.Add(), HEADS, ROWS)
        self.exp_pairs, self.keep_lower = over(ops.Exp(), HEADS), over(ops.Mul(), tokens, "__")
        self.sum_before = over(ops.CumSum(exclusive=True), tokens)

    def construct(self, gates: Tensor, resets: Tensor, lengths: Tensor, chunks: int) -> tuple[Tensor, ...]:
        heads, rows, _, length = gates.shape
        shape = (heads, rows, chunks, length // chunks)
        real, starts = self.flags(resets, lengths)
        real, cleared = real.reshape((1, *shape[1:])), self.scale(starts.reshape((1, *shape[1:])), -FORGET)
        forget = self.hide(self.mask(self.pick(gates, 0, 1).reshape(shape), real), cleared)
        write = self.hide(self.pick(gates, 1, 2).reshape(shape), self.scale(self.shift(real, 1.0), FORGET))
        between, before, after, total = self.sums(forget)
        within = self.add_writes(between, write.reshape(heads, rows, chunks, 1, -1))
        lower, totals = _from_diagonal(chunks + 1), self.fit_totals(total.reshape((*total.shape, 1)), 0, chunks + 1)
        return (
            self.exp_pairs(self.hide_reads(within, cleared.reshape((*cleared.shape, 1)))),
            self.exp(self.add(after, write)).reshape((*shape, 1)),
            self.exp(self.hide(before, cleared)).reshape((*shape, 1)),
            self.keep_lower(self.exp(self.sum_before(self.keep_lower(totals, lower), 2)), lower),
        )
