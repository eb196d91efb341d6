from typing import Any

from mindspore import Tensor

from dragon_ms.ops.backends.cpu.backend import NativeImplementation, Shape, native_gradient, native_operator
from dragon_ms.ops.core.sequence import around_flags
from dragon_ms.ops.ssm.causal_conv import CausalConvSpec

INPUT_AXES = ("b__", "__", "_", "b_", "b", "b__")


def _bprop(name: str, parts: int) -> Any:
    """One for each number of parts: recomputation does not take a call with starred arguments for a gradient."""
    gradient = native_gradient(f"{name}_gradient", 0, 1, 2, 5)

    def of_one_part(
        x: Tensor, weight: Tensor, bias: Tensor, resets: Tensor, lengths: Tensor, state: Tensor, out: Any, d_out: Any
    ) -> Any:
        gradients = gradient(x, weight, bias, resets, lengths, state, d_out[0], d_out[1])
        return around_flags(gradients, 3, resets, lengths)

    def of_three_parts(
        x: Tensor, weight: Tensor, bias: Tensor, resets: Tensor, lengths: Tensor, state: Tensor, out: Any, d_out: Any
    ) -> Any:
        gradients = gradient(x, weight, bias, resets, lengths, state, d_out[0], d_out[1], d_out[2], d_out[3])
        return around_flags(gradients, 3, resets, lengths)

    return {1: of_one_part, 3: of_three_parts}[parts]


class NativeCausalConv(NativeImplementation):
    implements = CausalConvSpec

    def __init__(self, spec: CausalConvSpec) -> None:
        super().__init__(spec)

        def shapes(*inputs: Shape) -> tuple[Shape, ...]:
            return *([*inputs[0][:2], width] for width in spec.widths), inputs[-1]

        outputs = ["b__"] * (len(spec.widths) + 1)
        name = "linear_causal_conv" if spec.linear else "causal_conv"
        self.convolve = native_operator(name, INPUT_AXES, outputs, shapes, _bprop(name, len(spec.widths)))

    def construct(self, *arguments: Tensor) -> tuple[Tensor, ...]:
        return self.convolve(*arguments)
