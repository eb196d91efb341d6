from typing import Any

import mindspore as ms
from mindspore import Tensor

from dragon_ms.ops.backends.cpu.backend import NativeImplementation, Shape, native_gradient, native_operator
from dragon_ms.ops.backends.cpu.sparse import BLOCK, PACKED_AXES, block_count
from dragon_ms.ops.bdh.linear_attention import ROTATION_CODES, LinearAttentionSpec
from dragon_ms.ops.core.implementation import JoinParts, no_gradients, parts_held

# Scoring a whole window costs less than going through the state until the window is about this many widths long.
WIDTHS_IN_ONE_CHUNK = 4

INPUTS = 8  # before a state
OUTPUT_AXES = ("phb_d", "phb___")


def chunk_blocks(spec: LinearAttentionSpec, length: int, carried: bool) -> int:
    whole = spec.one_chunk or (not carried and length <= WIDTHS_IN_ONE_CHUNK * spec.width)
    return block_count(length) if whole else 1


def _bprop() -> Any:
    gradient = native_gradient("linear_attention_gradient", 0, 1, 3)

    def bprop(
        u: Tensor,
        x: Tensor,
        frequencies: Tensor,
        log_decay: Tensor,
        rotation: Tensor,
        positions: Tensor,
        resets: Tensor,
        lengths: Tensor,
        out: Any,
        d_out: Any,
    ) -> Any:
        d_u, d_x, d_decay = gradient(
            u, x, frequencies, log_decay, rotation, positions, resets, lengths, out[0], out[1], d_out[0]
        )
        return (d_u, d_x, *no_gradients(frequencies), d_decay, *no_gradients(rotation, positions, resets, lengths))

    return bprop


def _carried_bprop() -> Any:
    gradient = native_gradient("linear_attention_carried_gradient", 0, 1, 3, INPUTS)

    def bprop(
        u: Tensor,
        x: Tensor,
        frequencies: Tensor,
        log_decay: Tensor,
        rotation: Tensor,
        positions: Tensor,
        resets: Tensor,
        lengths: Tensor,
        state: Tensor,
        out: Any,
        d_out: Any,
    ) -> Any:
        d_u, d_x, d_decay, d_state = gradient(
            u,
            x,
            frequencies,
            log_decay,
            rotation,
            positions,
            resets,
            lengths,
            state,
            out[0],
            out[1],
            d_out[0],
            d_out[2],
        )
        fixed = no_gradients(rotation, positions, resets, lengths)
        return (d_u, d_x, *no_gradients(frequencies), d_decay, *fixed, d_state)

    return bprop


class NativeLinearAttention(NativeImplementation):
    implements = LinearAttentionSpec

    def __init__(self, spec: LinearAttentionSpec) -> None:
        super().__init__(spec)
        self.log_decay = None if spec.gated else Tensor(spec.log_decay, ms.float32)
        inputs = ("b_d", PACKED_AXES, "n", "hb__" if spec.gated else "h", "_", "b_", "b_", "b")
        self.rotation = Tensor([ROTATION_CODES[spec.rotation]], ms.int32)
        self.attend = native_operator("linear_attention", inputs, OUTPUT_AXES, self.shapes, _bprop())
        self.attend_carried = native_operator(
            "linear_attention_carried", (*inputs, "bhnd"), (*OUTPUT_AXES, "bhnd"), self.shapes, _carried_bprop()
        )
        self.join = JoinParts(OUTPUT_AXES[0])

    def shapes(self, *inputs: Shape) -> tuple[Shape, ...]:
        """Of a, of the scores that the backward pass needs, and of the state if one is given."""
        u, x, state = inputs[0], inputs[1], inputs[INPUTS:]
        parts = parts_held(x[3], self.spec.neurons, self.neuron_parts)
        return [parts, x[0], *u], [parts, *x[:3], chunk_blocks(self.spec, u[1], bool(state)), BLOCK * BLOCK], *state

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
        inputs = (
            u,
            x,
            frequencies,
            self.log_decay if gates is None else gates,
            self.rotation,
            positions,
            resets,
            lengths,
        )
        if state is None:
            return self.join(self.attend(*inputs)[0]), None
        a, _, state = self.attend_carried(*inputs, state)
        return self.join(a), state
