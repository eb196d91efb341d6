"""What the low-bit operators share. A quantised value is a scale times an integer code.

Every form multiplies the codes and applies the scales afterwards. Sums of codes are exact in float32 and in int32
alike, so a product has the same bits from floating-point and integer kernels, and from master and packed weights.
Gradients pass straight through the rounding.
"""

from dataclasses import astuple, dataclass

import numpy as np
from numpy.typing import NDArray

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
    integer: bool = False  # whether the C++ form multiplies integers

    def as_array(self) -> NDArray[np.int32]:
        return np.array(astuple(self), np.int32)


def words_for(count: int, bits: int) -> int:
    return (count * bits + WORD_BITS - 1) // WORD_BITS
