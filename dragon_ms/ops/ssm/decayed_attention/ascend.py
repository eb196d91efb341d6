from typing import Any

from mindspore import Tensor

from dragon_ms.ops.backends.ascend.backend import Kernels, Shape, TritonImplementation, fused, like
from dragon_ms.ops.core.implementation import JoinParts, no_gradients, parts_held
from dragon_ms.ops.ssm.decayed_attention import DecayedAttentionSpec


class TritonDecayedAttention(TritonImplementation):
    implements = DecayedAttentionSpec

    def __init__(self, spec: DecayedAttentionSpec) -> None:
        super().__init__(spec)
        self.forward_kernels = Kernels(spec, "forward", "cccfiif")
        self.backward_kernels = Kernels(spec, "backward", "cccfiifff")
        keys, state = spec.axes("hbtn"), spec.axes("bhn_")
        decay, output = ("h__n", "phbt_") if spec.by_key else ("_bt_", "__bt_")
        inputs = (keys, keys, "_bt_", decay, "bt", "b", state)
        self.attend = fused(self.launch, self.gradient, self.shapes, self.two_floats, inputs, (output, state))
        self.by_key, self.join = spec.by_key, JoinParts("phbt_")

    def shapes(self, q: Shape, k: Shape, v: Shape, *rest: Shape) -> tuple[Shape, Shape]:
        parts = parts_held(q[3], self.spec.key_width, self.neuron_parts) if self.by_key else 1
        return [parts, *q[:3], v[3]], rest[-1]

    def launch(
        self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, resets: Tensor, lengths: Tensor, state: Tensor
    ) -> Any:
        return self.forward_kernels(q, k, v, log_decay, resets, lengths, state)

    def gradient(
        self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, resets: Tensor, lengths: Tensor, state: Tensor,
        out: Any, d_out: Any,
    ) -> Any:  # fmt: skip
        inputs = (q, k, v, log_decay)
        gradients = self.backward_kernels(*inputs, resets, lengths, state, d_out[0], d_out[1])
        return like(gradients[:4], inputs) + no_gradients(resets, lengths) + gradients[4:]

    def construct(
        self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, resets: Tensor, lengths: Tensor, state: Tensor
    ) -> tuple[Tensor, Tensor]:
        if self.declines_call(q.shape[1], q.shape[2], True):
            return self.plain(q, k, v, log_decay, resets, lengths, state)
        parts, state = self.attend(q, k, v, log_decay, resets, lengths, state)
        return self.join(parts), state
