from mindspore import Tensor, ops

from dragon_ms.ops.core.axes import over
from dragon_ms.ops.core.implementation import Implementation
from dragon_ms.ops.core.linear_scan import FORGET, TokenScan
from dragon_ms.ops.core.product import Product
from dragon_ms.ops.core.sequence import TokenFlags
from dragon_ms.ops.ssm.selective_scan import SelectiveScanSpec

CHANNELS, STATES = "b__", "b___"  # [B, T, I] and [B, T, I, S]


class PlainSelectiveScan(Implementation):
    implements = SelectiveScanSpec

    def __init__(self, spec: SelectiveScanSpec) -> None:
        super().__init__(spec)
        self.flags, self.scan = TokenFlags(), TokenScan("_b_", after_token=True)
        self.shift, self.scale = over(ops.Add(), CHANNELS, "_"), over(ops.Mul(), CHANNELS, "_")
        self.softplus = over(ops.Softplus(), CHANNELS)
        self.multiply, self.add = over(ops.Mul(), CHANNELS, CHANNELS), over(ops.Add(), CHANNELS, CHANNELS)
        self.age, self.steepen = over(ops.Mul(), STATES, "__"), over(ops.Mul(), STATES, "")
        self.forget, self.outer = over(ops.Sub(), STATES, STATES), over(ops.Mul(), STATES, STATES)
        self.read = Product(STATES, STATES, "float32")

    def construct(
        self,
        v: Tensor,
        delta: Tensor,
        b: Tensor,
        c: Tensor,
        rate: Tensor,
        delta_bias: Tensor,
        skip: Tensor,
        resets: Tensor,
        lengths: Tensor,
        state: Tensor,
    ) -> tuple[Tensor, Tensor]:
        rows, length, channels = v.shape
        column, flat = (rows, length, -1, 1), (1, rows, length, -1)
        real, starts = self.flags(resets, lengths)
        real = real.reshape(rows, length, 1)
        step = self.multiply(self.softplus(self.shift(delta, delta_bias)), real)
        g = self.forget(self.age(step.reshape(column), rate), self.steepen(starts.reshape(column), FORGET))
        writes = self.outer(self.multiply(step, v).reshape(column), b.reshape(rows, length, 1, -1))
        states, final = self.scan(g.reshape(flat), writes.reshape(flat), state.reshape(1, rows, -1))
        read = self.read(states.reshape(rows, length, channels, -1), c.reshape(column)).reshape(v.shape)
        return self.multiply(self.add(read, self.scale(v, skip)), real), final.reshape(state.shape)
