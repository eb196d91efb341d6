from mindspore import Parameter, Tensor

from dragon_ms.ops.backends.cpu.custom import NativeImplementation, native_operator
from dragon_ms.ops.common.adamw import AdamwSpec


class NativeAdamw(NativeImplementation):
    def __init__(self, spec: AdamwSpec) -> None:
        super().__init__(spec)
        self.update = native_operator("adamw", (), ("_",), lambda *_: [1])
        # It writes to its inputs, so it must wait for every reader of the weight, and must never be optimised away.
        self.update.add_prim_attr("side_effect_mem", True)

    def construct(
        self, weight: Parameter, mean: Parameter, square: Parameter, gradient: Tensor, scalars: Tensor
    ) -> Tensor:
        return self.update(weight, mean, square, gradient, scalars)
