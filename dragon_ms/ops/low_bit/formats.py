"""The low-bit formats, with their quantisers and packing in NumPy.

A quantised value is a scale times an integer code. On float32 arrays these functions give the C++ operators' codes and
scales exactly.
"""

from dataclasses import astuple, dataclass

import numpy as np
from numpy.typing import NDArray

from dragon_ms.ops.core.reference import Array

SMALLEST_SCALE = 1e-8
TIE_MARGIN = 2.0**-15
"""An activation this close to a half rounds as one. Neurons are ratios of integers, so exact halves are common, and
float32's noise must not decide them."""
FLOAT_BITS = WORD_BITS = 32

WEIGHT_BITS = {"fp16": FLOAT_BITS, "int8": 8, "ternary158": 2, "packed2": 2, "sign1": 1}
SCALE_FACTORS = {8: 2 / 127, 2: 1.0, 1: 1.0}
"""By bits: a weight's scale over its mean magnitude."""
ACTIVATION_LEVELS = {"fp16": 0, "int8": 127, "int4_exp": 7, "uint8_pos_exp": 255}
SAVED_BITS = {"fp16": 16, "int8": 8, "int4_exp": 4}


@dataclass(frozen=True)
class Formats:
    """How one of a layer's products is quantised. The defaults leave it alone. `formats.h` mirrors the fields."""

    weight_bits: int = FLOAT_BITS
    input_levels: int = 0  # the largest code; 0 for floats
    output_levels: int = 0  # the same, after the ReLU
    saved_bits: int = FLOAT_BITS  # of the input that the backward pass reads
    packed: bool = False  # whether the weight comes as words of codes, and so has no gradient
    integer: bool = False  # whether the C++ operator multiplies integers

    def as_array(self) -> NDArray[np.int32]:
        return np.array(astuple(self), np.int32)


def words_for(count: int, bits: int) -> int:
    return (count * bits + WORD_BITS - 1) // WORD_BITS


INT8_LIMIT = 127


def round_away(values: Array, margin: float = 0) -> Array:
    return np.trunc(values + np.copysign(values.dtype.type(0.5 + margin), values))


def weight_scale(weight: Array, bits: int) -> Array:
    """[1]."""
    mean = np.abs(weight).mean(dtype=np.float64).astype(weight.dtype).reshape(1)
    return np.maximum(mean * SCALE_FACTORS[bits], SMALLEST_SCALE)


def weight_codes(weight: Array, scale: Array, bits: int) -> Array:
    if bits == 8:
        return round_away(np.clip(weight / scale, -INT8_LIMIT, INT8_LIMIT)).astype(np.int8)
    signs = np.where(weight >= 0, np.int8(1), np.int8(-1))
    return signs if bits == 1 else signs * (np.abs(weight) >= scale)


def pack(codes: Array, bits: int) -> Array:
    """Bytes along the last axis, lowest bits first and padded with zeros."""
    if bits == 8:
        return np.ascontiguousarray(codes).view(np.uint8)
    fields = _padded(((codes + 1) * bits // 2).view(np.uint8), 8 // bits)
    packed = np.zeros((*codes.shape[:-1], fields.shape[-1] * bits // 8), np.uint8)
    for index in range(8 // bits):
        packed |= fields[..., index :: 8 // bits] << (index * bits)
    return packed


def unpack(packed: Array, bits: int, count: int) -> Array:
    """The first `count` codes along the last axis. A ternary field that holds the invalid 3 gives 2."""
    if bits == 8:
        return packed.view(np.int8)[..., :count]
    fields = (packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & (2**bits - 1)
    return fields.reshape(*packed.shape[:-1], -1)[..., :count].view(np.int8) * (2 // bits) - 1


def pack_words(codes: Array, bits: int, axis: int) -> Array:
    """As the operators take a packed weight: `axis`, the model's width, becomes int32 words."""
    words = _padded(pack(np.moveaxis(codes, axis, -1), bits), WORD_BITS // 8).view(np.int32)
    return np.ascontiguousarray(np.moveaxis(words, -1, axis))


def _padded(values: Array, multiple: int) -> Array:
    extra = -values.shape[-1] % multiple
    return np.ascontiguousarray(np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, extra)]) if extra else values)
