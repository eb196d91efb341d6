from mindspore import Tensor, ops

from dragon_ms.ops.core.implementation import Implementation


class PlainSumOfSquares(Implementation):
    def construct(self, values: Tensor) -> Tensor:
        return ops.square(values).sum().reshape(1)
