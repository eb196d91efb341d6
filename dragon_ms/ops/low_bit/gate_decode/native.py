from typing import Any

import mindspore as ms
from mindspore import Tensor, ops

from dragon_ms.ops.backends.cpu.custom import Shape, native_operator
from dragon_ms.ops.backends.cpu.sparse import PACKED_AXES
from dragon_ms.ops.bdh.gate_decode.native import kernel_settings
from dragon_ms.ops.core.axes import over
from dragon_ms.ops.core.implementation import no_gradients
from dragon_ms.ops.core.partial_sums import JoinParts
from dragon_ms.ops.low_bit.common.native import FIRING_TYPES, PEAK_AXES, NativeLowBitForm, saved_tiles_shape
from dragon_ms.ops.low_bit.gate_decode import LowBitGateDecodeSpec

# Places among the decoding operator's inputs, and its gradient's. The first is a in one, and d_output in the other.
_ENCODER_V, _DECODER, _SAVED_A, _X = 5, 8, 10, 11


def _bprop() -> Any:
    def shapes(*inputs: Shape) -> tuple[Shape, ...]:
        return [*inputs[_SAVED_A][:3], inputs[0][-1]], inputs[_ENCODER_V], inputs[_DECODER], inputs[_X]

    gradient = native_operator("low_bit_gate_decode_gradient", (), ("hb_d", "hdn", "hnd", PACKED_AXES), shapes)

    def bprop(
        a: Tensor,
        a_peaks: Tensor,
        g_peaks: Tensor,
        y_peaks: Tensor,
        gate_formats: Tensor,
        encoder_v: Tensor,
        gate_scale: Tensor,
        decoder_formats: Tensor,
        decoder: Tensor,
        decoder_scale: Tensor,
        saved_a: Tensor,
        x: Tensor,
        settings: Tensor,
        port: Tensor,
        y: Tensor,
        out: Any,
        d_out: Any,
    ) -> tuple[Tensor, ...]:
        # No starred arguments: MindSpore would not count the call as a gradient, and would recompute nothing for it.
        d_a, d_encoder_v, d_decoder, d_x = gradient(
            d_out[0],
            a_peaks,
            g_peaks,
            y_peaks,
            gate_formats,
            encoder_v,
            gate_scale,
            decoder_formats,
            decoder,
            decoder_scale,
            saved_a,
            x,
            settings,
            out[1],
        )
        before = no_gradients(a_peaks, g_peaks, y_peaks, gate_formats)
        between = no_gradients(gate_scale, decoder_formats)
        after = no_gradients(decoder_scale, saved_a, x, settings)
        return d_a, *before, d_encoder_v, *between, d_decoder, *after, d_x, ops.zeros_like(y)

    return bprop


class NativeLowBitGateDecode(NativeLowBitForm):
    """The last of three operators carries all the gradients. It keeps a and y in their saved formats, and not g."""

    def __init__(self, spec: LowBitGateDecodeSpec) -> None:
        super().__init__(spec, spec.shared_read, spec.gate_formats.saved_bits)
        self.neuron_count = spec.heads * spec.neurons
        self.gate_formats = Tensor(spec.gate_formats.as_array())
        self.decoder_formats = Tensor(spec.decoder_formats.as_array())
        self.with_dropout = Tensor(kernel_settings(spec.threshold, spec.dropout))
        self.without_dropout = Tensor(kernel_settings(spec.threshold, 0))
        packed, vectors = PACKED_AXES, self.vector_axes
        self.fire = self.operator(
            "low_bit_fire", self.firing_inputs, self.firing_outputs, self.firing_shapes, dtypes=FIRING_TYPES
        )
        self.gate = self.operator(
            "low_bit_gate", ("b_", "_", packed, packed, "_", "b_", "hn"), (packed, PEAK_AXES, "hpb_"), self.gate_shapes
        )
        self.decode = self.operator(
            "low_bit_decode",
            (vectors, "b_", "b_", "b_", "_", "hdn", "_", "_", "hnd", "_", vectors, packed, "_", packed, packed),
            ("gpb_d", packed),
            self.decode_shapes,
            _bprop(),
            (ms.float32, ms.int32),
        )
        self.join, self.count = JoinParts("gpb_d"), over(ops.ReduceSum(), "hpb_")

    def gate_shapes(self, peaks: Shape, _: Shape, x: Shape, *__: Shape) -> tuple[Shape, ...]:
        return x, [peaks[0], *self.parts(x), peaks[1]], [x[0], self.parts(x)[1], x[1], 2]

    def decode_shapes(self, *inputs: Shape) -> tuple[Shape, ...]:
        x = inputs[_X]
        return [*self.parts(x), *inputs[0][1:]], saved_tiles_shape(x, self.spec.decoder_formats.saved_bits)

    def construct(
        self,
        x: tuple[Tensor, Tensor],
        a: Tensor,
        encoder_v: Tensor,
        decoder: Tensor,
        gate_scale: Tensor,
        decoder_scale: Tensor,
        token_keys: Tensor | None,
        neuron_keys: Tensor,
    ) -> tuple[Tensor, Tensor]:
        _, rows, length, _ = a.shape
        fixed = ops.stop_gradient
        settings = self.without_dropout if token_keys is None else self.with_dropout
        keys = ops.zeros((rows, length), ms.int32) if token_keys is None else token_keys
        a_peaks = self.input_peaks(a)
        g, g_peaks, saved_a = self.fire(fixed(a), a_peaks, self.gate_formats, encoder_v, gate_scale, self.threshold)
        g_peaks = self.join_peaks(g_peaks)
        y, y_peaks, active = self.gate(g_peaks, self.gate_formats, x[0], fixed(g), settings, keys, neuron_keys)
        peaks = a_peaks, g_peaks, self.join_peaks(y_peaks)
        weights = self.gate_formats, encoder_v, gate_scale, self.decoder_formats, decoder, decoder_scale
        output, _ = self.decode(a, *peaks, *weights, fixed(saved_a), x[0], settings, x[1], fixed(y))
        return self.join(output), self.count(fixed(active), (0, 1, 2)) / float(rows * length * self.neuron_count)
