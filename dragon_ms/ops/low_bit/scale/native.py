import mindspore as ms
from mindspore import Tensor, ops

from dragon_ms.ops.backends.cpu.custom import NativeImplementation, Shape, native_operator
from dragon_ms.ops.core.axes import over
from dragon_ms.ops.core.partial_sums import JoinParts, parts_held
from dragon_ms.ops.low_bit.common import SCALE_FACTORS, SMALLEST_SCALE
from dragon_ms.ops.low_bit.scale import LowBitScaleSpec


class NativeLowBitScale(NativeImplementation):
    def __init__(self, spec: LowBitScaleSpec) -> None:
        super().__init__(spec)
        self.factor, self.whole_shape = SCALE_FACTORS[spec.bits], Tensor(spec.shape, ms.int32)
        self.mean = native_operator("mean_magnitude", (spec.axes, "_"), ("gp_",), self.shapes)
        self.join = JoinParts("gp_")
        self.multiply, self.at_least = over(ops.Mul(), "_", ""), over(ops.Maximum(), "_", "")

    def shapes(self, weight: Shape, _: Shape) -> Shape:
        whole, neuron_axis = self.spec.shape, self.spec.axes.index("n")
        head_parts = parts_held(weight[0], whole[0], self.head_parts)
        return [head_parts, parts_held(weight[neuron_axis], whole[neuron_axis], self.neuron_parts), 1]

    def construct(self, weight: Tensor) -> Tensor:
        mean = self.join(self.mean(weight, self.whole_shape))
        return ops.stop_gradient(self.at_least(self.multiply(mean, self.factor), SMALLEST_SCALE))
