import mindspore as ms
from mindspore import Tensor, ops

from dragon_ms.ops.core.axes import over
from dragon_ms.ops.core.implementation import Implementation
from dragon_ms.ops.core.product import Product
from dragon_ms.ops.core.sequence import Columns, Span, TokenFlags, counting
from dragon_ms.ops.ssm.causal_conv import CausalConvSpec

ROWS = "b__"


class PlainCausalConv(Implementation):
    """Lays the old window and the new tokens in one line, and counts the resets along it to tell documents apart."""

    implements = CausalConvSpec

    def __init__(self, spec: CausalConvSpec) -> None:
        super().__init__(spec)
        self.taps, self.linear = spec.taps, spec.linear
        self.flags, self.span = TokenFlags(), Span(ROWS, 1)
        self.by_tap, self.parts = Columns("__", [1] * spec.taps), Columns(ROWS, spec.widths)
        self.transpose, self.join = over(ops.Transpose(), ROWS), over(ops.Concat(1), ROWS, ROWS)
        self.cumulate, self.to_float = over(ops.CumSum(), ROWS), over(ops.Cast(), ROWS)
        self.equal, self.is_at = over(ops.Equal(), ROWS, ROWS), over(ops.Equal(), ROWS, "__")
        self.multiply, self.subtract = over(ops.Mul(), ROWS, ROWS), over(ops.Sub(), ROWS, ROWS)
        self.scale, self.shift = over(ops.Mul(), ROWS, "_"), over(ops.Add(), ROWS, "_")
        self.grow, self.negate = over(ops.Mul(), ROWS, "__"), over(ops.Neg(), ROWS)
        self.sigmoid, self.gather = over(ops.Sigmoid(), ROWS), Product(ROWS, ROWS, "float32", transpose_a=True)

    def same(self, left: Tensor, right: Tensor) -> Tensor:
        return ops.stop_gradient(self.to_float(self.equal(left, right), ms.float32))

    def last_window(self, line: Tensor, documents: Tensor, lengths: Tensor) -> Tensor:
        size = line.shape[1]
        places = self.shift(self.to_float(lengths.reshape(-1, 1, 1), ms.float32), counting(self.taps))
        chosen = ops.stop_gradient(self.to_float(self.is_at(places, counting(size).reshape(size, 1)), ms.float32))
        return self.gather(line, self.multiply(chosen, self.same(documents, self.span(documents, size - 1, size))))

    def construct(
        self, x: Tensor, weight: Tensor, bias: Tensor, resets: Tensor, lengths: Tensor, state: Tensor
    ) -> tuple[Tensor, ...]:
        rows, length, _ = x.shape
        real, starts = self.flags(resets, lengths)
        # Nothing slices a Concat itself: the partitioner takes its inputs to be of one size, and picks one of them.
        starts = starts.reshape(rows, length, 1)
        none = self.grow(self.span(starts, 0, 1), ops.zeros((self.taps, 1), ms.float32))
        document, documents = self.cumulate(starts, 1), self.cumulate(self.join((none, starts)), 1)
        opposite = self.negate(self.join((self.transpose(state, (0, 2, 1)), x)))
        weights = self.by_tap(weight)
        total = self.shift(self.scale(x, weights[-1].reshape(-1)), bias)
        for tap in range(1, self.taps):
            visible = self.same(self.span(documents, tap, tap + length), document)
            inputs = self.multiply(self.span(opposite, tap, tap + length), visible)
            total = self.subtract(total, self.scale(inputs, weights[tap - 1].reshape(-1)))
        total = self.multiply(total, real.reshape(rows, length, 1))
        output = total if self.linear else self.multiply(total, self.sigmoid(total))
        return (*self.parts(output), self.negate(self.last_window(opposite, documents, lengths)))
