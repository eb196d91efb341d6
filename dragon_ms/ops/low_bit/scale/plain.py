from mindspore import Tensor, ops

from dragon_ms.ops.core.axes import over
from dragon_ms.ops.core.implementation import Implementation
from dragon_ms.ops.low_bit.common import SCALE_FACTORS, SMALLEST_SCALE
from dragon_ms.ops.low_bit.scale import LowBitScaleSpec


class PlainLowBitScale(Implementation):
    def __init__(self, spec: LowBitScaleSpec) -> None:
        super().__init__(spec)
        self.factor, self.width_axis = SCALE_FACTORS[spec.bits], spec.axes.index("d")
        self.abs, self.neuron_means = over(ops.Abs(), spec.axes), over(ops.ReduceMean(), spec.axes)
        self.mean, self.subtract = over(ops.ReduceMean(), "hn"), over(ops.Sub(), "hn", "_")
        self.add = over(ops.Add(), "_", "_")
        self.multiply, self.at_least = over(ops.Mul(), "_", ""), over(ops.Maximum(), "_", "")

    def construct(self, weight: Tensor) -> Tensor:
        means = self.neuron_means(self.abs(weight), self.width_axis)
        # A second pass over what the first left out makes up for float32's sum, which would move borderline codes.
        rough = self.mean(means).reshape(1)
        mean = self.add(rough, self.mean(self.subtract(means, rough)).reshape(1))
        return ops.stop_gradient(self.at_least(self.multiply(mean, self.factor), SMALLEST_SCALE))
