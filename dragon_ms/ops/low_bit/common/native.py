"""What the C++ forms of the low-bit operators share."""

from typing import Any
from zlib import crc32

import mindspore as ms
from mindspore import Tensor, nn, ops

from dragon_ms.ops.backends.cpu.custom import NativeImplementation, Shape, native_operator
from dragon_ms.ops.backends.cpu.sparse import BLOCK, PACKED_AXES, packed_shape
from dragon_ms.ops.bdh.encode import EncodeSpec
from dragon_ms.ops.bdh.gate_decode import GateDecodeSpec
from dragon_ms.ops.core.axes import over
from dragon_ms.ops.core.partial_sums import parts_held
from dragon_ms.ops.low_bit.common import words_for

PEAK_AXES = "bgp_"
FIRING_TYPES = (ms.float32, ms.float32, ms.int32)
_MASK_WORDS = 2


def saved_tiles_shape(packed: Shape, bits: int) -> list[int]:
    return [*packed[:4], _MASK_WORDS + words_for(BLOCK, bits)]


class JoinPeaks(nn.Cell):
    """Each rank's peak of each token, to the peaks [B, T]."""

    def __init__(self, axes: str = PEAK_AXES) -> None:
        super().__init__()
        self.largest = over(ops.ReduceMax(), axes)

    def construct(self, peaks: Tensor) -> Tensor:
        rows, head_parts, neuron_parts, length = peaks.shape
        peaks = ops.stop_gradient(peaks)
        return peaks.reshape(rows, length) if head_parts * neuron_parts == 1 else self.largest(peaks, (1, 2))


class NativeLowBitForm(NativeImplementation):
    """A form with one product that fires neurons, as `firing.h` describes it."""

    def __init__(self, spec: EncodeSpec | GateDecodeSpec, shared_input: bool, saved_bits: int) -> None:
        super().__init__(spec)
        self.shared_input, self.saved_bits = shared_input, saved_bits
        self.vector_axes, input_peak_axes = ("_b_d", "b___") if shared_input else ("hb_d", "bg__")
        self.firing_inputs = (self.vector_axes, "b_", "_", "hdn", "_", "_")
        self.firing_outputs = (PACKED_AXES, PEAK_AXES, self.vector_axes)
        self.threshold = Tensor([spec.threshold], ms.float32)
        self.find_peaks = self.operator("token_peaks", (self.vector_axes,), (input_peak_axes,), self.input_peak_shape)
        self.join_input_peaks, self.join_peaks = JoinPeaks(input_peak_axes), JoinPeaks()

    def operator(self, *arguments: Any, **keywords: Any) -> Any:
        """A `native_operator` whose shapes depend on the spec. MindSpore takes two with equal attributes for one."""
        return native_operator(*arguments, **keywords).add_prim_attr("spec", crc32(repr(self.spec).encode()))

    def input_peaks(self, vectors: Tensor) -> Tensor:
        return self.join_input_peaks(self.find_peaks(ops.stop_gradient(vectors)))

    def input_peak_shape(self, vectors: Shape) -> Shape:
        head_parts = 1 if self.shared_input else parts_held(vectors[0], self.spec.heads, self.head_parts)
        return [vectors[1], head_parts, 1, vectors[2]]

    def parts(self, packed: Shape) -> list[int]:
        head_parts = parts_held(packed[0], self.spec.heads, self.head_parts)
        return [head_parts, parts_held(packed[3], self.spec.neurons, self.neuron_parts)]

    def firing_shapes(self, vectors: Shape, peaks: Shape, _: Shape, weights: Shape, *__: Shape) -> tuple[Shape, ...]:
        """Of the activity, of its peaks and of the saved input."""
        packed, saved = packed_shape(peaks, weights), [*vectors[:3], words_for(vectors[3], self.saved_bits)]
        return packed, [peaks[0], *self.parts(packed), peaks[1]], saved
