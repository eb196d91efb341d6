from mindspore import Tensor

from dragon_ms.ops.backends.cpu.backend import NativeImplementation, native_operator, scan_bprop
from dragon_ms.ops.ssm.state_space_dual import StateSpaceDualSpec

INPUT_AXES = ("b___", "b___", "b___", "b__", "b__", "b__", "_", "b_", "b", "b___")


class NativeStateSpaceDual(NativeImplementation):
    implements = StateSpaceDualSpec

    def __init__(self, spec: StateSpaceDualSpec) -> None:
        super().__init__(spec)
        name, outputs = spec.operator, ("b___", "b___")
        self.scan = native_operator(
            name, INPUT_AXES, outputs, lambda *shapes: (shapes[2], shapes[-1]), scan_bprop(name)
        )

    def construct(self, *arguments: Tensor) -> tuple[Tensor, Tensor]:
        return self.scan(*arguments)
