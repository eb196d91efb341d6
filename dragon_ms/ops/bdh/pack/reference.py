from dragon_ms.ops.bdh.pack import PackSpec
from dragon_ms.ops.core.reference import Array


def forward(spec: PackSpec, x: Array) -> Array:
    return x


def backward(spec: PackSpec, x: Array, d_x: Array) -> Array:
    return d_x * (x > 0)
