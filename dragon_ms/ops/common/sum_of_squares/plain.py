from mindspore import Tensor, ops

from dragon_ms.ops.core.form import Form


class PlainSumOfSquares(Form):
    def construct(self, values: Tensor) -> Tensor:
        return ops.square(values).sum().reshape(1)
