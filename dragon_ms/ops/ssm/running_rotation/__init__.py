"""running_rotation(q, k, advance, resets, lengths, angle) -> (q, k, angle).

Mamba-3's rotary embedding, whose angles are driven by the data. For each head, token by token:

    angle = (angle + advance) mod 2 pi,  then pair i, that is (2i, 2i + 1), of q and of k is rotated by angle_i

q and k are [B, T, J, S], `advance` is [B, T, J, A] and `angle` is [B, J, A], with 2A <= S; later coordinates stay. The
angle is cleared before each token where `resets` [B, T] is 1, and stands still past a row's entry in `lengths` [B].
"""

import math
from dataclasses import dataclass

import numpy as np

from dragon_ms.ops.core.reference import Array, token_flags
from dragon_ms.ops.core.spec import OperatorSpec


@dataclass(frozen=True, kw_only=True)
class RunningRotationSpec(OperatorSpec):
    operator = "running_rotation"
    optional = True

    state_size: int
    angles: int

    def forward(
        self, q: Array, k: Array, advance: Array, resets: Array, lengths: Array, angle: Array
    ) -> tuple[Array, Array, Array]:
        """Returns the rotated q and k, and the final angle."""
        angles = _angles(advance, *token_flags(resets, lengths), angle)
        return _rotate(q, angles), _rotate(k, angles), angles[:, -1]

    def backward(
        self,
        q: Array,
        k: Array,
        advance: Array,
        resets: Array,
        lengths: Array,
        angle: Array,
        d_q: Array,
        d_k: Array,
        d_angle: Array,
    ) -> tuple[Array, Array, Array, Array]:
        """Returns the gradients of q, k, advance and the initial angle."""
        real, keep = token_flags(resets, lengths)
        angles, count = _angles(advance, real, keep, angle), angle.shape[-1]
        d_q, d_k = _rotate(d_q, -angles), _rotate(d_k, -angles)
        torque = (_pairs(q, count).conj() * _pairs(d_q, count) + _pairs(k, count).conj() * _pairs(d_k, count)).imag
        d_advance = np.zeros(advance.shape)
        for t in reversed(range(q.shape[1])):
            d_angle = d_angle + torque[:, t]
            d_advance[:, t] = d_angle * real[:, t, None, None]
            d_angle = d_angle * keep[:, t, None, None]
        return d_q, d_k, d_advance, d_angle


def _angles(advance: Array, real: Array, keep: Array, angle: Array) -> Array:
    angles = np.zeros(advance.shape)
    for t in range(advance.shape[1]):
        angle = angles[:, t] = (angle * keep[:, t, None, None] + advance[:, t] * real[:, t, None, None]) % math.tau
    return angles


def _pairs(vectors: Array, count: int) -> Array:
    return vectors[..., 0 : 2 * count : 2] + 1j * vectors[..., 1 : 2 * count : 2]


def _rotate(vectors: Array, angles: Array) -> Array:
    count, rotated = angles.shape[-1], vectors.copy()
    pairs = _pairs(vectors, count) * np.exp(1j * angles)
    rotated[..., 0 : 2 * count : 2], rotated[..., 1 : 2 * count : 2] = pairs.real, pairs.imag
    return rotated
