"""The two kinds of decay inside a chunk.

Both Cells take q and k [H, B, Z, C, K] for Z chunks of C tokens, and the token flags [1, B, Z, C]. They return the
scores [H, B, Z, C, C], the log-factors with which each token reads the chunk's first state and writes its last one,
[H, B, Z, C, 1 or K], and the chunk's whole log-decay, [H, B, Z, 1 or K].
"""

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from dragon_ms.ops.core.axes import over
from dragon_ms.ops.core.linear_scan import FORGET, LogDecays
from dragon_ms.ops.core.product import Product

KEY_CHUNK = 32
ROWS, COLUMNS, KEYS, SCORES = "_b__", "_b___", "hb__n", "hb___"

Factors = tuple[Tensor, Tensor, Tensor, Tensor]


class _Links(nn.Cell):
    """The factors for log-decays [H or 1, B, Z, C]. A token that resets reads nothing, and forgets all before it."""

    def __init__(self) -> None:
        super().__init__()
        self.sums = LogDecays("_b_")
        self.scale, self.shift = over(ops.Mul(), ROWS, ""), over(ops.Sub(), ROWS, "")
        self.add, self.subtract = over(ops.Add(), ROWS, ROWS), over(ops.Sub(), ROWS, ROWS)
        self.hide_rows, self.exp = over(ops.Sub(), COLUMNS, COLUMNS), over(ops.Exp(), COLUMNS)

    def construct(self, g: Tensor | None, real: Tensor, starts: Tensor) -> Factors:
        padding, reset = self.scale(self.shift(real, 1.0), -FORGET), self.scale(starts, FORGET)
        blind = self.add(padding, reset)
        between, before, after, total = self.sums(self.scale(starts, -FORGET) if g is None else self.subtract(g, reset))
        column = (*before.shape, 1)
        return (
            self.exp(self.hide_rows(between, blind.reshape((*blind.shape, 1)))),
            self.subtract(before, blind).reshape(column),
            self.subtract(after, padding).reshape(column),
            total.reshape((*total.shape, 1)),
        )


class TokenDecay(nn.Cell):
    """One decay for all keys factors out of the scores."""

    def __init__(self, compute_dtype: str) -> None:
        super().__init__()
        self.links, self.scores = _Links(), Product(COLUMNS, COLUMNS, compute_dtype, transpose_b=True)
        self.mask, self.weigh = over(ops.Mul(), ROWS, ROWS), over(ops.Mul(), COLUMNS, COLUMNS)

    def construct(self, q: Tensor, k: Tensor, log_decay: Tensor, real: Tensor, starts: Tensor) -> Factors:
        within, read, write, total = self.links(self.mask(log_decay.reshape(q.shape[:4]), real), real, starts)
        return self.weigh(self.scores(q, k), within), read, write, total


class KeyDecay(nn.Cell):
    """A decay d for each key stays inside the scores, as d ** (i - 1 - j) between a token i and an earlier j.

    Splitting that into d ** i and d ** -j overflows. Instead the chunk is halved again and again, and the pairs that a
    border m parts are scored with d ** (i - m) and d ** (m - 1 - j), neither of which exceeds one.
    """

    def __init__(self, compute_dtype: str) -> None:
        super().__init__()
        token = np.arange(KEY_CHUNK)
        distances, parted = [], []
        for half in 2 ** np.arange(KEY_CHUNK.bit_length() - 1):
            block, offset = np.divmod(token, half)
            is_later = block % 2 == 1
            distances.append(np.where(is_later, offset, half - 1 - offset)[:, None])
            parted.append(is_later[:, None] & (block[:, None] == block + 1))
        self.distances = tuple(Tensor(distance, ms.float32) for distance in distances)
        self.parted = tuple(Tensor(pairs, ms.float32) for pairs in parted)
        self.links, self.scores = _Links(), Product(KEYS, KEYS, compute_dtype, transpose_b=True)
        self.table, self.exp = over(ops.Mul(), "h___n", "__"), over(ops.Exp(), "h___n")
        self.fade, self.select = over(ops.Mul(), KEYS, "h___n"), over(ops.Mul(), SCORES, "__")
        self.add, self.mask = over(ops.Add(), SCORES, SCORES), over(ops.Mul(), SCORES, COLUMNS)
        self.count_before = over(ops.CumSum(exclusive=True), COLUMNS)
        self.count_after = over(ops.CumSum(exclusive=True, reverse=True), COLUMNS)
        self.count_all = over(ops.ReduceSum(keep_dims=True), COLUMNS)
        self.age, self.cut = over(ops.Mul(), COLUMNS, "h___n"), over(ops.Add(), KEYS, COLUMNS)

    def construct(self, q: Tensor, k: Tensor, log_decay: Tensor, real: Tensor, starts: Tensor) -> Factors:
        heads, rows, chunks, _, keys = q.shape
        log_decay = log_decay.reshape(heads, 1, 1, 1, keys)
        scores = self.select(self.scores(q, k), self.parted[0])
        for level in range(1, len(self.parted)):
            fading = self.exp(self.table(log_decay, self.distances[level]))
            part = self.scores(self.fade(q, fading), self.fade(k, fading))
            scores = self.add(scores, self.select(part, self.parted[level]))
        within, read, write, total = self.links(None, real, starts)
        ticks = real.reshape(read.shape)
        total = self.cut(self.age(self.count_all(ticks, 3), log_decay), total.reshape(1, rows, chunks, 1, 1))
        return (
            self.mask(scores, within),
            self.cut(self.age(self.count_before(ticks, 3), log_decay), read),
            self.cut(self.age(self.count_after(ticks, 3), log_decay), write),
            total.reshape(heads, rows, chunks, keys),
        )
