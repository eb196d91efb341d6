from mindspore import Tensor

from dragon_ms.ops.core.implementation import Implementation


class PlainPack(Implementation):
    def construct(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return x, x
