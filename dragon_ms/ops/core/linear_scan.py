"""The recurrence h = exp(g) h + term, in graphs whose size does not depend on its length.

Every exponent here is a sum of log-decays, never the difference of two running sums. So nothing overflows, a steep
step costs its neighbours no precision, and a reset is just a log-decay of `-FORGET`.
"""

import math

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from dragon_ms.ops.core.axes import over
from dragon_ms.ops.core.product import Product
from dragon_ms.ops.core.sequence import Span

FORGET = 1e4  # exp(-FORGET) is exactly zero
UNROLLED = 8


@ops.constexpr
def _triangles(size: int) -> tuple[Tensor, Tensor]:
    below = np.tri(size, k=-1)
    return Tensor(below, ms.float32), Tensor(FORGET * (1 - below), ms.float32)


@ops.constexpr
def _group_size(steps: int, levels: int) -> int:
    return math.ceil(steps ** (1 / levels) - 1e-9)


class LogDecays(nn.Cell):
    """From the log-decays g [..., C] of a group of steps, the sums of g over four kinds of interval.

    between [..., C, C]   the steps strictly between j and a later i; at most -FORGET unless j < i
    before, after         the steps before and after each, [..., C]
    total [...]           all of them
    """

    def __init__(self, leading: str) -> None:
        super().__init__()
        vector, matrix = leading + "_", leading + "__"
        self.axis = len(leading)
        self.sum_before = over(ops.CumSum(exclusive=True), vector)
        self.sum_after = over(ops.CumSum(exclusive=True, reverse=True), vector)
        self.sum_all, self.sum_down = over(ops.ReduceSum(), vector), over(ops.CumSum(exclusive=True), matrix)
        self.spread, self.hide = over(ops.Mul(), matrix, "__"), over(ops.Sub(), matrix, "__")

    def construct(self, g: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        below, not_below = _triangles(g.shape[-1])
        between = self.hide(self.sum_down(self.spread(g.reshape((*g.shape, 1)), below), self.axis), not_below)
        return between, self.sum_before(g, self.axis), self.sum_after(g, self.axis), self.sum_all(g, self.axis)


class FractionalPart(nn.Cell):
    """Drops the whole part, which no gradient notices."""

    def __init__(self, axes: str) -> None:
        super().__init__()
        self.floor, self.subtract = over(ops.Floor(), axes), over(ops.Sub(), axes, axes)

    def construct(self, turns: Tensor) -> Tensor:
        return self.subtract(turns, ops.stop_gradient(self.floor(turns)))


class _Level(nn.Cell):
    """Scans groups of steps by a matrix product each, and leaves the groups' own recurrence to the next level."""

    def __init__(self, lanes: str, levels: int, periodic: bool) -> None:
        super().__init__()
        four, five, six = lanes + "_", lanes + "__", lanes + "___"
        self.levels = levels
        self.outer = _Level(lanes, levels - 1, periodic) if levels > 1 else None
        self.wrap = FractionalPart(five) if periodic else None
        self.fit_decays, self.fit_terms, self.sums = Span(four, 3), Span(five, 3), LogDecays(four)
        self.exp, self.add = over(ops.Exp(), six), over(ops.Add(), six, six)
        self.product = Product(six, six, "float32")

    def construct(self, g: Tensor, terms: Tensor, initial: Tensor) -> tuple[Tensor, Tensor]:
        lanes, steps, width = terms.shape[:3], terms.shape[3], terms.shape[4]
        size = _group_size(steps, self.levels)
        count = (steps + size - 1) // size
        groups = (*lanes, count)
        between, before, after, total = self.sums(self.fit_decays(g, 0, count * size).reshape((*groups, size)))
        terms = self.fit_terms(terms, 0, count * size).reshape((*groups, size, width))
        totals = self.product(self.exp(after.reshape((*groups, 1, size))), terms)
        if self.outer is None:
            starts = initial.reshape(totals.shape)
            final = self.add(totals, self.product(self.exp(total.reshape((*groups, 1, 1))), starts))
        else:
            totals = totals.reshape((*groups, width))
            starts, final = self.outer(total, totals if self.wrap is None else self.wrap(totals), initial)
        inherited = self.product(self.exp(before.reshape((*groups, size, 1))), starts.reshape((*groups, 1, width)))
        states = self.add(self.product(self.exp(between), terms), inherited).reshape((*lanes, count * size, width))
        return self.fit_terms(states, 0, steps), final.reshape(initial.shape)


class ChunkScan(nn.Cell):
    """h before each of Z steps, and after the last, from g [H, B, Z, F], terms [H, B, Z, F, V] and h [H, B, F, V].

    `lanes` gives the logical axes of H, B and F. The work for each step grows as the `levels`-th root of Z. If
    `periodic`, every g is 0 or a reset and only the fraction of h matters, which then stays accurate over any length.
    """

    def __init__(self, lanes: str, levels: int, periodic: bool = False) -> None:
        super().__init__()
        by_step = lanes[:2] + "_" + lanes[2]
        self.decays_by_lane, self.terms_by_lane = over(ops.Transpose(), by_step), over(ops.Transpose(), by_step + "_")
        self.by_step = over(ops.Transpose(), lanes + "__")
        self.scan = _Level(lanes, levels, periodic)

    def construct(self, g: Tensor, terms: Tensor, initial: Tensor) -> tuple[Tensor, Tensor]:
        g, terms = self.decays_by_lane(g, (0, 1, 3, 2)), self.terms_by_lane(terms, (0, 1, 3, 2, 4))
        states, final = self.scan(g, terms, initial)
        return self.by_step(states, (0, 1, 3, 2, 4)), final


class TokenScan(nn.Cell):
    """h before or after each token, and the final h, from g and terms [H, B, T, F] and h [H, B, F].

    All chunks run their few tokens side by side from zero, and then add what they inherit.
    """

    def __init__(self, lanes: str, *, after_token: bool, periodic: bool = False) -> None:
        super().__init__()
        flat, chunked = lanes[:2] + "_" + lanes[2], lanes[:2] + "__" + lanes[2]
        self.after_token = after_token
        self.fit, self.carry = Span(flat, 2), ChunkScan(lanes, 3, periodic)
        self.split, self.join = over(ops.Split(3, UNROLLED), chunked), over(ops.Concat(3), *[chunked] * UNROLLED)
        self.exp, self.sum = over(ops.Exp(), chunked), over(ops.ReduceSum(), chunked)
        self.cumulate = over(ops.CumSum(exclusive=not after_token), chunked)
        self.multiply, self.add = over(ops.Mul(), chunked, chunked), over(ops.Add(), chunked, chunked)
        self.clear = over(ops.Mul(), chunked, "")

    def step(self, g: Tensor, term: Tensor, initial: Tensor) -> tuple[Tensor, Tensor]:
        shape = (*g.shape[:2], 1, *g.shape[2:])
        final = self.add(self.multiply(self.exp(g.reshape(shape)), initial.reshape(shape)), term.reshape(shape))
        return (final if self.after_token else initial).reshape(g.shape), final.reshape(initial.shape)

    def construct(self, g: Tensor, terms: Tensor, initial: Tensor) -> tuple[Tensor, Tensor]:
        heads, rows, length, width = terms.shape
        if length == 1:
            return self.step(g, terms, initial)
        chunks = (length + UNROLLED - 1) // UNROLLED
        g = self.fit(g, 0, chunks * UNROLLED).reshape(heads, rows, chunks, UNROLLED, width)
        decays, terms = self.split(self.exp(g)), self.split(self.fit(terms, 0, chunks * UNROLLED).reshape(g.shape))
        h = terms[0]
        local: tuple[Tensor, ...] = (h if self.after_token else self.clear(h, 0.0),)
        for token in range(1, UNROLLED):
            before, h = h, self.add(self.multiply(decays[token], h), terms[token])
            local += (h if self.after_token else before,)
        totals = h.reshape(heads, rows, chunks, width, 1)
        starts, final = self.carry(self.sum(g, 3), totals, initial.reshape(heads, rows, width, 1))
        inherited = self.multiply(self.exp(self.cumulate(g, 3)), starts.reshape(heads, rows, chunks, 1, width))
        states = self.add(self.join(local), inherited).reshape(heads, rows, chunks * UNROLLED, width)
        return self.fit(states, 0, length), final.reshape(initial.shape)
