import numpy as np

from dragon_ms.ops.common.norm import NormSpec
from dragon_ms.ops.core.reference import Array


def _centre(spec: NormSpec, values: Array) -> Array:
    return values - values.mean(-1, keepdims=True) if spec.centred else values


def _deviation(spec: NormSpec, z: Array) -> Array:
    return np.sqrt(np.mean(_centre(spec, z) ** 2, -1, keepdims=True) + spec.eps)


def forward(spec: NormSpec, z: Array, gamma: Array, beta: Array) -> Array:
    return _centre(spec, z) / _deviation(spec, z) * gamma + beta


def backward(spec: NormSpec, z: Array, gamma: Array, beta: Array, d_output: Array) -> tuple[Array, Array, Array]:
    unit, d_unit = _centre(spec, z) / _deviation(spec, z), d_output * gamma
    d_z = _centre(spec, d_unit - unit * np.mean(d_unit * unit, -1, keepdims=True)) / _deviation(spec, z)
    leading = tuple(range(z.ndim - 1))
    return d_z, np.sum(d_output * unit, leading), np.sum(d_output, leading)
