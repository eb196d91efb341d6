"""A weight as its packed codes and their scale."""

import math
from dataclasses import dataclass

import numpy as np

from dragon_ms.model.declarations import Shape
from dragon_ms.ops.core.reference import Array
from dragon_ms.ops.low_bit.formats import INT8_LIMIT, SCALE_FACTORS, pack, unpack, weight_codes, weight_scale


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
