from mindspore import Tensor

from dragon_ms.ops.backends.cpu.custom import NativeForm, native_operator
from dragon_ms.ops.common.sum_of_squares import SumOfSquaresSpec


class NativeSumOfSquares(NativeForm):
    def __init__(self, spec: SumOfSquaresSpec) -> None:
        super().__init__(spec)
        self.sum = native_operator("sum_of_squares", (), ("_",), lambda _: [1])

    def construct(self, values: Tensor) -> Tensor:
        return self.sum(values)
