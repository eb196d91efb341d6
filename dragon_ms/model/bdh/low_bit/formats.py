"""From the `quant` table to how each product runs, and a weight as its packed codes."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from dragon_ms.config.model.low_bit import UNQUANTISED, WEIGHT_OF_TARGET, Quant
from dragon_ms.config.model.specs import Shape
from dragon_ms.ops.core.reference import Array
from dragon_ms.ops.low_bit.formats import (
    ACTIVATION_LEVELS,
    FLOAT_BITS,
    INT8_LIMIT,
    SAVED_BITS,
    SCALE_FACTORS,
    WEIGHT_BITS,
    Formats,
    pack,
    unpack,
    weight_codes,
    weight_scale,
)

Runtime = Literal[
    "fake_quant_reference", "packed_reference", "packed_native_inference", "packed_native_training_forward"
]


def runtime_of(quant: Quant, native: bool, packed: bool = False) -> Runtime:
    """`native`: the C++ operators run. `packed`: the model holds packed weights in place of master weights."""
    if packed:
        return "packed_native_inference" if native else "packed_reference"
    return "packed_native_training_forward" if native and quant.asks_for_integer_training else "fake_quant_reference"


def quantised_weights(quant: Quant) -> dict[str, int]:
    """The bits of each weight that has codes, by the weight's name."""
    formats = quant.weight_formats
    return {WEIGHT_OF_TARGET[target]: WEIGHT_BITS[name] for target, name in formats.items() if name != UNQUANTISED}


def product_formats(quant: Quant, packed: bool) -> dict[str, Formats]:
    """By the weight's name."""
    formats = dict.fromkeys(WEIGHT_OF_TARGET.values(), Formats())
    levels, saved = ACTIVATION_LEVELS[quant.act_format], quant.saved_activations
    for target, weight_format in quant.weight_formats.items():
        has_codes = weight_format != UNQUANTISED
        formats[WEIGHT_OF_TARGET[target]] = Formats(
            weight_bits=WEIGHT_BITS[weight_format],
            input_levels=levels,
            output_levels=levels if quant.quantises_neurons and target != "encoder" else 0,
            saved_bits=SAVED_BITS[saved.format] if saved.enabled else FLOAT_BITS,
            packed=packed and has_codes,
            integer=has_codes and levels > 0 and (packed or quant.asks_for_integer_training),
        )
    return formats


def scale_name(weight: str) -> str:
    """The tensor that goes with a packed weight."""
    return f"{weight}.scale"


@dataclass(frozen=True)
class PackedWeight:
    bits: int
    shape: Shape
    scale: float
    packed: Array  # bytes, in row-major order

    @classmethod
    def of(cls, master: Array, bits: int) -> "PackedWeight":
        scale = weight_scale(master, bits)
        return cls.of_codes(weight_codes(master, scale, bits), bits, scale.item())

    @classmethod
    def of_codes(cls, codes: Array, bits: int, scale: float) -> "PackedWeight":
        return cls(bits, codes.shape, scale, pack(codes.reshape(-1), bits))

    def codes(self) -> Array:
        return unpack(self.packed, self.bits, math.prod(self.shape)).reshape(self.shape)

    def master(self) -> Array:
        """Master weights that quantise to these codes and this scale, so that training can go on from them.

        Scale times code would not do: its mean magnitude is another, and the scale follows that.
        """
        codes = self.codes()
        sizes = np.abs(codes).astype(np.float32)
        missing = codes.size / SCALE_FACTORS[self.bits] - sizes.sum(dtype=np.float64)
        largest = sizes == (INT8_LIMIT if self.bits == 8 else 1)
        # The largest code stands for any size above it. Failing that, each other code has half a step of room.
        movable = largest if missing >= 0 and largest.any() else sizes > 0
        sizes[movable] += missing / max(np.count_nonzero(movable), 1)
        return np.copysign(sizes * np.float32(self.scale), codes, dtype=np.float32)
