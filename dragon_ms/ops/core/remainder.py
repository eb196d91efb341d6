"""The remainder by a power of two."""

import mindspore as ms
from mindspore import Tensor, nn, ops

from dragon_ms.ops.core.axes import over


class Remainder(nn.Cell):
    """int32 values modulo `modulus`, as a mask: CANN's FloorMod is a division, for at most a million elements."""

    def __init__(self, axes: str, modulus: int) -> None:
        super().__init__()
        assert modulus & (modulus - 1) == 0
        self.mask, self.keep = Tensor(modulus - 1, ms.int32), over(ops.BitwiseAnd(), axes, "")

    def construct(self, values: Tensor) -> Tensor:
        return self.keep(values, self.mask)
