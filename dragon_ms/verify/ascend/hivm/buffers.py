"""Strided windows on raw memory. A window may overhang its memory, as a masked tile does, until it is accessed."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

ON_CHIP_BYTES = {"ub": 192 * 1024, "cbuf": 512 * 1024, "cc": 128 * 1024}  # UB, L1 and L0C
ELEMENTS: dict[str, np.dtype] = {
    "f32": np.dtype(np.float32),
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "i1": np.dtype(np.bool_),  # one bit in memory
    **{f"i{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
}
POISON = 0xFF  # a float of these bytes is NaN


class Fault(Exception):
    """The compiled kernel does something that would fail or hang on a device."""


def unwritten(size: int) -> np.ndarray:
    return np.full(size, POISON, np.uint8)


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class Buffer(NamedTuple):
    memory: np.ndarray  # bytes
    space: str
    address: int
    dtype: np.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements, like the offset
    offset: int = 0

    @classmethod
    def at(cls, memory: np.ndarray, space: str, address: int, dtype: np.dtype, shape: Sequence[int]) -> Buffer:
        return cls(memory, space, address, dtype, tuple(shape), dense_strides(shape))

    @classmethod
    def of(cls, array: np.ndarray, space: str = "gm") -> Buffer:
        """A flat window through which a kernel writes to the array itself."""
        if not array.flags.c_contiguous:
            raise ValueError("kernels take contiguous arrays")
        return cls.at(array.reshape(-1).view(np.uint8), space, 0, array.dtype, (array.size,))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_aligned(self) -> bool:
        """Whether it starts where the vector unit can."""
        return (8 * self.address + self.offset * (1 if self.dtype == np.bool_ else 8 * self.dtype.itemsize)) % 256 == 0

    def read(self) -> np.ndarray:
        if self.dtype == np.bool_:
            return self._window(np.unpackbits(self._bit_bytes(), bitorder="little"), 0)
        return self._window(self.memory, self.address)

    def write(self, values: Any) -> None:
        if self.dtype == np.bool_:
            bits = np.unpackbits(self._bit_bytes(), bitorder="little")
            self._window(bits, 0)[...] = values
            self._bit_bytes()[...] = np.packbits(bits, bitorder="little")
        else:
            self._window(self.memory, self.address)[...] = values

    def spoil(self) -> None:
        """Marks the contents as unknown."""
        self.write(unwritten(8).view(self.dtype)[0])

    def _bit_bytes(self) -> np.ndarray:
        last = self.offset + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return self.memory[self.address : self.address + last // 8 + 1]

    def _window(self, memory: np.ndarray, address: int) -> np.ndarray:
        if 0 in self.shape:
            return np.empty(self.shape, self.dtype)
        size = self.dtype.itemsize
        try:
            strides = [stride * size for stride in self.strides]
            return np.ndarray(self.shape, self.dtype, memory.data, address + self.offset * size, strides)
        except (TypeError, ValueError):
            raise Fault(f"an access of shape {self.shape} leaves its {self.space} memory") from None


def read_matrix(fractal: Buffer) -> np.ndarray:
    """The cube's layout, (column block, row block, row, column), as a float32 matrix."""
    column_blocks, row_blocks, rows, columns = fractal.shape
    return fractal.read().transpose(1, 2, 0, 3).astype(np.float32).reshape(row_blocks * rows, column_blocks * columns)


def write_matrix(fractal: Buffer, values: np.ndarray) -> None:
    """Writes the top left corner, and leaves the rest as it is."""
    column_blocks, row_blocks, rows, columns = fractal.shape
    if values.shape != (row_blocks * rows, column_blocks * columns):
        corner, values = values, read_matrix(fractal)
        values[: corner.shape[0], : corner.shape[1]] = corner
    fractal.write(values.reshape(row_blocks, rows, column_blocks, columns).transpose(2, 0, 1, 3))
