"""The output gate of the Mamba mixers in float64."""

import numpy as np

from dragon_ms.ops.core.reference import Array
from dragon_ms.ops.core.reference_math import silu, silu_slope
from dragon_ms.ops.ssm.gated_norm import GatedNormSpec


def _group_mean(z: Array, groups: int) -> Array:
    grouped = z.reshape(*z.shape[:-1], groups, -1)
    return np.broadcast_to(grouped.mean(-1, keepdims=True), grouped.shape).reshape(z.shape)


def forward(spec: GatedNormSpec, o: Array, z: Array, weight: Array) -> Array:
    gated = o * silu(z)
    if spec.norm == "none":
        return gated
    measured = o if spec.norm == "before" else gated
    return gated * weight / np.sqrt(_group_mean(measured**2, spec.groups) + spec.eps)


def backward(spec: GatedNormSpec, o: Array, z: Array, weight: Array, d_output: Array) -> tuple[Array, Array, Array]:
    """Returns the gradients of o, z and weight."""
    if spec.norm == "none":
        return d_output * silu(z), d_output * o * silu_slope(z), np.zeros(weight.shape)
    gated = o * silu(z)
    measured = o if spec.norm == "before" else gated
    scale = 1.0 / np.sqrt(_group_mean(measured**2, spec.groups) + spec.eps)
    d_measured = -measured * scale**3 * _group_mean(d_output * gated * weight, spec.groups)
    d_gated = d_output * weight * scale + (d_measured if spec.norm == "after" else 0.0)
    d_o = d_gated * silu(z) + (d_measured if spec.norm == "before" else 0.0)
    return d_o, d_gated * o * silu_slope(z), (d_output * gated * scale).sum((0, 1))
