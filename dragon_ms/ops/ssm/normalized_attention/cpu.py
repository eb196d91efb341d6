from typing import Any

from mindspore import Tensor, ops

from dragon_ms.ops.backends.cpu.backend import NativeImplementation, Shape, native_gradient, native_operator
from dragon_ms.ops.backends.cpu.sparse import PACKED_AXES
from dragon_ms.ops.core.axes import over
from dragon_ms.ops.core.implementation import JoinParts, parts_held
from dragon_ms.ops.core.sequence import around_flags
from dragon_ms.ops.ssm.normalized_attention import EPSILON, NormalizedAttentionSpec

INPUT_AXES, OUTPUT_AXES, STATE_AXES = ("b__", PACKED_AXES, "hn", "b_", "b"), ("phb__", "phb__"), ("bhn_", "bhn")


def _bprop() -> Any:
    gradient = native_gradient("normalized_attention_gradient", 0, 1, 2)

    def bprop(u: Tensor, x: Tensor, log_decay: Tensor, resets: Tensor, lengths: Tensor, out: Any, d_out: Any) -> Any:
        return around_flags(gradient(u, x, log_decay, resets, lengths, d_out[0], d_out[1]), 3, resets, lengths)

    return bprop


def _carried_bprop() -> Any:
    gradient = native_gradient("normalized_attention_carried_gradient", 0, 1, 2, 5, 6)

    def bprop(
        u: Tensor, x: Tensor, log_decay: Tensor, resets: Tensor, lengths: Tensor, rho: Tensor, nu: Tensor,
        out: Any, d_out: Any,
    ) -> Any:  # fmt: skip
        gradients = gradient(u, x, log_decay, resets, lengths, rho, nu, d_out[0], d_out[1], d_out[2], d_out[3])
        return around_flags(gradients, 3, resets, lengths)

    return bprop


class NativeNormalizedAttention(NativeImplementation):
    """Reads x packed, as the C++ `encode` leaves it."""

    implements = NormalizedAttentionSpec

    def __init__(self, spec: NormalizedAttentionSpec) -> None:
        super().__init__(spec)
        self.attend = native_operator("normalized_attention", INPUT_AXES, OUTPUT_AXES, self.shapes, _bprop())
        self.attend_carried = native_operator(
            "normalized_attention_carried",
            INPUT_AXES + STATE_AXES,
            OUTPUT_AXES + STATE_AXES,
            self.shapes,
            _carried_bprop(),
        )
        self.join = JoinParts(OUTPUT_AXES[0])
        self.pad, self.divide = over(ops.Add(), "hb__", ""), over(ops.RealDiv(), "hb__", "hb__")

    def shapes(self, *inputs: Shape) -> tuple[Shape, ...]:
        """Of the weighted reads and of the sum of x, both still to be summed over ranks, and of the state if given."""
        u, x = inputs[:2]
        leading = [parts_held(x[3], self.spec.neurons, self.neuron_parts), x[0], *u[:2]]
        return [*leading, u[2]], [*leading, 1], *inputs[len(INPUT_AXES) :]

    def construct(
        self,
        x: Tensor,
        u: Tensor,
        log_decay: Tensor,
        resets: Tensor,
        lengths: Tensor,
        rho: Tensor | None,
        nu: Tensor | None,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        if rho is None:
            read, total = self.attend(u, x, log_decay, resets, lengths)
        else:
            read, total, rho, nu = self.attend_carried(u, x, log_decay, resets, lengths, rho, nu)
        return self.divide(self.join(read), self.pad(self.join(total), EPSILON)), rho, nu
