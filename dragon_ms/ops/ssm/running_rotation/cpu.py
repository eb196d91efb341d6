from typing import Any

from mindspore import Tensor

from dragon_ms.ops.backends.cpu.backend import NativeImplementation, native_gradient, native_operator
from dragon_ms.ops.core.sequence import around_flags
from dragon_ms.ops.ssm.running_rotation import RunningRotationSpec

INPUT_AXES, OUTPUT_AXES = ("b___", "b___", "b___", "b_", "b", "b__"), ("b___", "b___", "b__")


def _bprop() -> Any:
    gradient = native_gradient("running_rotation_gradient", 0, 1, 2, 5)

    def bprop(
        q: Tensor, k: Tensor, advance: Tensor, resets: Tensor, lengths: Tensor, angle: Tensor, out: Any, d_out: Any
    ) -> Any:
        gradients = gradient(q, k, advance, resets, lengths, angle, d_out[0], d_out[1], d_out[2])
        return around_flags(gradients, 3, resets, lengths)

    return bprop


class NativeRunningRotation(NativeImplementation):
    implements = RunningRotationSpec

    def __init__(self, spec: RunningRotationSpec) -> None:
        super().__init__(spec)
        self.rotate = native_operator(
            "running_rotation", INPUT_AXES, OUTPUT_AXES, lambda *shapes: (*shapes[:2], shapes[-1]), _bprop()
        )

    def construct(self, *arguments: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self.rotate(*arguments)
