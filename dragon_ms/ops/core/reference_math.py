"""What the float64 references of the state-space operators share."""

import numpy as np

from dragon_ms.ops.core.reference import Array


def token_flags(resets: Array, lengths: Array) -> tuple[Array, Array]:
    """Returns (real, keep), each [B, T]: 1 where a token is not padding, and 0 where it clears the state first."""
    real = np.arange(resets.shape[1]) < lengths[:, None]
    return real.astype(np.float64), 1.0 - (real & (resets != 0))


def softplus(z: Array) -> Array:
    return np.logaddexp(0.0, z)


def sigmoid(z: Array) -> Array:
    return np.exp(-softplus(-z))


def silu(z: Array) -> Array:
    return z * sigmoid(z)


def silu_slope(z: Array) -> Array:
    return sigmoid(z) * (1.0 + z * sigmoid(-z))


def sum_to(gradient: Array, shape: tuple[int, ...]) -> Array:
    """Sums over the axes along which an input of that shape was broadcast."""
    return gradient.sum(tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True)
