from typing import Any

import mindspore as ms
from mindspore import Tensor

from dragon_ms.ops.backends.ascend.backend import Kernels, Shape, TritonImplementation, fused, like
from dragon_ms.ops.bdh.linear_attention import LinearAttentionSpec
from dragon_ms.ops.core.implementation import JoinParts, no_gradients, parts_held

OUTPUT_AXES, STATE_AXES = "phbtd", "bhnd"


class TritonLinearAttention(TritonImplementation):
    implements = LinearAttentionSpec

    def __init__(self, spec: LinearAttentionSpec) -> None:
        spec = spec.core
        super().__init__(spec)
        self.gated, self.join = spec.gated, JoinParts(OUTPUT_AXES)
        self.log_decay = None if spec.gated else Tensor(spec.log_decay, ms.float32)
        inputs, a = ("hbtn", "btd", "n", "bt", "bt", "b", "hb__" if spec.gated else "h"), "f" if spec.gated else "-"
        self.forward_kernels = Kernels(spec, "forward", "ccfiii-f")
        self.backward_kernels = Kernels(spec, "backward", "ccfiii-ff-" + a)
        self.attend = fused(self.launch, self.gradient, self.shape, self.one_float, inputs, [OUTPUT_AXES])
        self.forward_carrying = Kernels(spec, "forward", "ccfiiiff")
        self.backward_carrying = Kernels(spec, "backward", "ccfiiiffff" + a)
        self.attend_carrying = fused(
            self.launch_carrying,
            self.gradient_carrying,
            self.shapes,
            self.two_floats,
            (*inputs, STATE_AXES),
            (OUTPUT_AXES, STATE_AXES),
        )

    @classmethod
    def declines(cls, spec: LinearAttentionSpec) -> str | None:
        return "the Triton kernels always work in chunks" if spec.one_chunk else super().declines(spec.core)

    def shape(self, x: Shape, u: Shape, *_: Shape) -> Shape:
        return [parts_held(x[3], self.spec.neurons, self.neuron_parts), x[0], *u]

    def shapes(self, *inputs: Shape) -> tuple[Shape, Shape]:
        return self.shape(*inputs), inputs[-1]

    def launch(
        self, x: Tensor, u: Tensor, rates: Tensor, positions: Tensor, resets: Tensor, lengths: Tensor, decay: Tensor
    ) -> Tensor:
        return self.forward_kernels(x, u, rates, positions, resets, lengths, decay)[0]

    def gradient(
        self, x: Tensor, u: Tensor, rates: Tensor, positions: Tensor, resets: Tensor, lengths: Tensor, decay: Tensor,
        out: Tensor, d_out: Tensor,
    ) -> Any:  # fmt: skip
        fixed = (rates, positions, resets, lengths)
        if self.gated:
            d_x, d_u, d_decay = self.backward_kernels(x, u, *fixed, decay, d_out, out)
        else:
            d_x, d_u, d_decay = self.backward_kernels(x, u, *fixed, decay, d_out) + no_gradients(decay)
        return (*like((d_x, d_u), (x, u)), *no_gradients(*fixed), d_decay)

    def launch_carrying(
        self, x: Tensor, u: Tensor, rates: Tensor, positions: Tensor, resets: Tensor, lengths: Tensor, decay: Tensor,
        state: Tensor,
    ) -> Any:  # fmt: skip
        return self.forward_carrying(x, u, rates, positions, resets, lengths, state, decay)

    def gradient_carrying(
        self, x: Tensor, u: Tensor, rates: Tensor, positions: Tensor, resets: Tensor, lengths: Tensor, decay: Tensor,
        state: Tensor, out: Any, d_out: Any,
    ) -> Any:  # fmt: skip
        fixed = (rates, positions, resets, lengths)
        operands = (x, u, *fixed, state, decay, d_out[0], d_out[1])
        if self.gated:
            d_x, d_u, d_state, d_decay = self.backward_carrying(*operands, out[0])
        else:
            d_x, d_u, d_state, d_decay = self.backward_carrying(*operands) + no_gradients(decay)
        return (*like((d_x, d_u), (x, u)), *no_gradients(*fixed), d_decay, d_state)

    def construct(
        self,
        x: Tensor,
        u: Tensor,
        frequencies: Tensor,
        positions: Tensor,
        resets: Tensor,
        lengths: Tensor,
        state: Tensor | None,
        gates: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        if self.declines_call(x.shape[1], x.shape[2], state is not None):
            return self.plain(x, u, frequencies, positions, resets, lengths, state, gates)
        inputs = (x, u, frequencies, positions, resets, lengths, self.log_decay if gates is None else gates)
        if state is None:
            return self.join(self.attend(*inputs)), None
        parts, state = self.attend_carrying(*inputs, state)
        return self.join(parts), state
