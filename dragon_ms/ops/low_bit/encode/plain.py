from mindspore import Tensor

from dragon_ms.ops.core.implementation import Implementation
from dragon_ms.ops.low_bit.common.plain import LowBitFiring
from dragon_ms.ops.low_bit.encode import LowBitEncodeSpec


class PlainLowBitEncode(Implementation):
    def __init__(self, spec: LowBitEncodeSpec) -> None:
        super().__init__(spec)
        self.fire = LowBitFiring(spec.formats, spec.heads, spec.width, True, spec.threshold, spec.compute_dtype)

    def construct(self, u: Tensor, encoder: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        x = self.fire(u.reshape((1, *u.shape)), encoder, scale)
        return x, x

    def dense(self, x: Tensor, u: Tensor) -> Tensor:
        return x
