from typing import Any

import mindspore as ms
from mindspore import Tensor, ops

from dragon_ms.ops.backends.cpu.custom import Shape, native_operator
from dragon_ms.ops.backends.cpu.sparse import PACKED_AXES
from dragon_ms.ops.bdh.encode.native import unpack_operator
from dragon_ms.ops.low_bit.common.native import FIRING_TYPES, NativeLowBitForm, saved_tiles_shape
from dragon_ms.ops.low_bit.encode import LowBitEncodeSpec


def _bprop() -> Any:
    def shapes(peaks: Shape, _: Shape, encoder: Shape, *__: Shape) -> tuple[Shape, Shape]:
        return [1, *peaks, encoder[1]], encoder

    gradient = native_operator("low_bit_encode_gradient", (), ("_b_d", "hdn"), shapes)

    def bprop(
        u: Tensor,
        peaks: Tensor,
        formats: Tensor,
        encoder: Tensor,
        scale: Tensor,
        threshold: Tensor,
        out: Any,
        d_out: Any,
    ) -> tuple[Tensor, ...]:
        d_u, d_encoder = gradient(peaks, formats, encoder, scale, out[2], out[3], d_out[0], d_out[4])
        none = ops.zeros_like
        return d_u, none(peaks), none(formats), d_encoder, none(scale), none(threshold)

    return bprop


def _straight_through(peaks: Tensor, formats: Tensor, x: Tensor, out: Tensor, d_out: Tensor) -> tuple[Tensor, ...]:
    return ops.zeros_like(peaks), ops.zeros_like(formats), d_out


class NativeLowBitEncode(NativeLowBitForm):
    """Like `NativeEncode`. Its backward pass reads the saved u and a bit for each neuron, but not x."""

    def __init__(self, spec: LowBitEncodeSpec) -> None:
        super().__init__(spec, True, spec.formats.saved_bits)
        self.formats, self.rounds = Tensor(spec.formats.as_array()), spec.formats.output_levels > 0
        self.encode = self.operator(
            "low_bit_encode",
            self.firing_inputs,
            (*self.firing_outputs, PACKED_AXES, PACKED_AXES),
            self.shapes,
            _bprop(),
            (*FIRING_TYPES, ms.int32, ms.float32),
        )
        self.round = native_operator(
            "round_neurons", ("b_", "_", PACKED_AXES), (PACKED_AXES,), lambda *inputs: inputs[2], _straight_through
        )
        self.unpack = unpack_operator()
        self.fixed = ops.StopGradient()  # an attribute, so that it can be recomputed with x

    def shapes(self, *inputs: Shape) -> tuple[Shape, ...]:
        x, peaks, saved = self.firing_shapes(*inputs)
        return x, peaks, saved, saved_tiles_shape(x, 0), x

    def construct(self, u: Tensor, encoder: Tensor, scale: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        u = u.reshape((1, *u.shape))
        x, peaks, _, _, port = self.encode(u, self.input_peaks(u), self.formats, encoder, scale, self.threshold)
        if self.rounds:
            x = self.round(self.join_peaks(peaks), self.formats, x)
        return x, (self.fixed(x), port)

    def dense(self, x: Tensor, u: Tensor) -> Tensor:
        return self.unpack(ops.stop_gradient(u), x)
