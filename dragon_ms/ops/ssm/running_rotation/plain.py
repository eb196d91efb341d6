import math

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops

from dragon_ms.ops.core.axes import over
from dragon_ms.ops.core.implementation import Implementation
from dragon_ms.ops.core.linear_scan import FORGET, FractionalPart, TokenScan
from dragon_ms.ops.core.product import Product
from dragon_ms.ops.core.sequence import TokenFlags
from dragon_ms.ops.ssm.running_rotation import RunningRotationSpec

LINE = "_b__"  # [1, B, T, J * A]


class PlainRunningRotation(Implementation):
    """Counts in turns, whose whole part can be dropped exactly. Constant matrices do the work of strided slices."""

    implements = RunningRotationSpec

    def __init__(self, spec: RunningRotationSpec) -> None:
        super().__init__(spec)
        pair = np.arange(spec.angles)
        widen, quarter_turn = np.zeros((spec.angles, spec.state_size)), np.zeros((spec.state_size, spec.state_size))
        widen[pair, 2 * pair] = widen[pair, 2 * pair + 1] = math.tau
        quarter_turn[2 * pair, 2 * pair + 1], quarter_turn[2 * pair + 1, 2 * pair] = 1, -1
        self.widen, self.quarter_turn = Tensor(widen, ms.float32), Tensor(quarter_turn, ms.float32)
        self.flags, self.accumulate = TokenFlags(), TokenScan("_b_", after_token=True, periodic=True)
        self.mask, self.spread = over(ops.Mul(), LINE, LINE), over(ops.Mul(), LINE, "_")
        self.scale, self.scale_state = over(ops.Mul(), LINE, ""), over(ops.Mul(), "_b_", "")
        self.wrap, self.wrap_state = FractionalPart(LINE), FractionalPart("_b_")
        self.product = Product("b_", "__", "float32")
        self.cos, self.sin = over(ops.Cos(), "b_"), over(ops.Sin(), "b_")
        self.multiply, self.add = over(ops.Mul(), "b_", "b_"), over(ops.Add(), "b_", "b_")

    def rotate(self, vectors: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        flat = vectors.reshape(cos.shape)
        turned = self.product(flat, self.quarter_turn)
        return self.add(self.multiply(flat, cos), self.multiply(turned, sin)).reshape(vectors.shape)

    def construct(
        self, q: Tensor, k: Tensor, advance: Tensor, resets: Tensor, lengths: Tensor, angle: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        rows, length, heads, count = advance.shape
        line = (1, rows, length, -1)
        real, starts = self.flags(resets, lengths)
        g = self.spread(starts.reshape(line), ops.full((heads * count,), -FORGET, dtype=ms.float32))
        steps = self.mask(advance.reshape(line), self.scale(real.reshape(line), 1 / math.tau))
        turns, final = self.accumulate(g, steps, self.scale_state(angle.reshape(1, rows, -1), 1 / math.tau))
        angles = self.product(self.wrap(turns).reshape(-1, count), self.widen)
        cos, sin = self.cos(angles), self.sin(angles)
        final = self.scale_state(self.wrap_state(final), math.tau).reshape(angle.shape)
        return self.rotate(q, cos, sin), self.rotate(k, cos, sin), final
