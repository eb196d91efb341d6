from mindspore import Tensor

from dragon_ms.ops.backends.cpu.custom import NativeImplementation, native_operator
from dragon_ms.ops.common.sum_of_squares import SumOfSquaresSpec


class NativeSumOfSquares(NativeImplementation):
    def __init__(self, spec: SumOfSquaresSpec) -> None:
        super().__init__(spec)
        self.sum = native_operator("sum_of_squares", (), ("_",), lambda _: [1])

    def construct(self, values: Tensor) -> Tensor:
        return self.sum(values)
