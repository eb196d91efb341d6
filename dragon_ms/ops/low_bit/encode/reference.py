from dragon_ms.ops.core.reference import Array
from dragon_ms.ops.low_bit.common.reference import drive, fire, product_backward
from dragon_ms.ops.low_bit.encode import LowBitEncodeSpec


def forward(spec: LowBitEncodeSpec, u: Array, encoder: Array, scale: Array) -> Array:
    return fire(spec.formats, u[None], encoder, scale, spec.threshold)


def backward(spec: LowBitEncodeSpec, u: Array, encoder: Array, scale: Array, d_x: Array) -> tuple[Array, Array]:
    d_drive = d_x * (drive(spec.formats, u[None], encoder, scale, spec.threshold) > 0)
    d_u, d_encoder = product_backward(spec.formats, u[None], encoder, scale, d_drive)
    return d_u[0], d_encoder
