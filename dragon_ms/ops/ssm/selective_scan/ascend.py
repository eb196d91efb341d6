from typing import Any

from mindspore import Tensor

from dragon_ms.ops.backends.ascend.backend import Kernels, Shape, TritonImplementation, fused, like
from dragon_ms.ops.core.implementation import no_gradients
from dragon_ms.ops.ssm.selective_scan import SelectiveScanSpec

INPUT_AXES = ("bt_", "bt_", "bt_", "bt_", "__", "_", "_", "bt", "b", "b__")


class TritonSelectiveScan(TritonImplementation):
    implements = SelectiveScanSpec

    def __init__(self, spec: SelectiveScanSpec) -> None:
        super().__init__(spec)
        self.forward_kernels = Kernels(spec, "forward", "ccccfffiif")
        self.backward_kernels = Kernels(spec, "backward", "ccccfffiifff")
        self.scan = fused(self.launch, self.gradient, self.shapes, self.two_floats, INPUT_AXES, ("bt_", "b__"))

    def shapes(self, *inputs: Shape) -> tuple[Shape, Shape]:
        return inputs[0], inputs[-1]

    def launch(
        self, v: Tensor, delta: Tensor, b: Tensor, c: Tensor, rate: Tensor, delta_bias: Tensor, skip: Tensor,
        resets: Tensor, lengths: Tensor, state: Tensor,
    ) -> Any:  # fmt: skip
        return self.forward_kernels(v, delta, b, c, rate, delta_bias, skip, resets, lengths, state)

    def gradient(
        self, v: Tensor, delta: Tensor, b: Tensor, c: Tensor, rate: Tensor, delta_bias: Tensor, skip: Tensor,
        resets: Tensor, lengths: Tensor, state: Tensor, out: Any, d_out: Any,
    ) -> Any:  # fmt: skip
        inputs = (v, delta, b, c, rate, delta_bias, skip)
        gradients = self.backward_kernels(*inputs, resets, lengths, state, d_out[0], d_out[1])
        return like(gradients[:7], inputs) + no_gradients(resets, lengths) + gradients[7:]

    def construct(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        if self.declines_call(inputs[0].shape[0], inputs[0].shape[1], True):
            return self.plain(*inputs)
        return self.scan(*inputs)
