"""Draws the tensors of a case.

Rows have ragged lengths and document resets, and states start non-zero. Values are rounded to the compute type first,
so that an error measures the kernels and not their inputs.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from dragon_ms.ops.backends.ascend.runner import Array, Placeholder, numpy_type

_POOL = 1_000_003  # random numbers drawn for one tensor; a larger one repeats them, out of step with its rows

Shape = tuple[int, ...]


class Values:
    """Draws a case's tensors. `coarse` makes the products before a ReLU exact, so that two forms agree on its sign."""

    def __init__(self, dtype: str, coarse: bool = False) -> None:
        self.dtype, self.coarse, self.random = dtype, coarse, np.random.default_rng(0)

    def make(self, shape: Shape, dtype: str, draw: Callable[[int], Any]) -> Array:
        pool = np.asarray(draw(min(math.prod(shape), _POOL)))
        return np.resize(pool.astype(numpy_type(dtype)), shape)

    def normal(self, *shape: int, scale: float = 1.0, dtype: str | None = None) -> Array:
        return self.make(shape, dtype or self.dtype, lambda size: scale * self.random.standard_normal(size))

    def exact(self, *shape: int) -> Array:
        return self.normal(*shape, dtype="float32")

    def factor(self, *shape: int) -> Array:
        if self.coarse:
            return self.make(shape, self.dtype, lambda size: self.random.integers(-1, 2, size) / 4)
        return self.normal(*shape, scale=0.25)

    def firing(self, *shape: int) -> Array:
        return self.make(shape, self.dtype, lambda size: np.maximum(self.random.standard_normal(size), 0) / 4)

    def log_decays(self, *shape: int) -> Array:
        """Mostly gentle, so that states matter, with a few that would overflow a careless kernel."""
        strengths, shares = [0, 0.002, 0.02, 20, 100], [0.1, 0.68, 0.2, 0.01, 0.01]
        return self.make(
            shape, "float32", lambda size: -self.random.choice(strengths, size, p=shares) * self.random.random(size)
        )

    def flags(self, rows: int, length: int) -> tuple[Array, Array]:
        """`resets` and `lengths`. The first row is one whole document, so that its first state reaches its last."""
        resets = np.zeros((rows, length), np.int32)
        resets[1:, [length // 3, length // 3 + length // 50, length - 1]] = 1
        resets[2:, 0] = 1
        lengths = length - np.arange(rows) * (length // 5 + 1) % length
        return self.make((rows, length), "int32", lambda _: resets), self.make((rows,), "int32", lambda _: lengths)


class Shapes(Values):
    """Draws nothing."""

    def make(self, shape: Shape, dtype: str, draw: Callable[[int], Any]) -> Placeholder:
        return Placeholder(shape, dtype)
