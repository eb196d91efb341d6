"""The low-bit products on dequantised values. The conventions are those of `ops.reference`."""

import numpy as np

from dragon_ms.ops.core.reference import Array
from dragon_ms.ops.low_bit.common import FLOAT_BITS, SMALLEST_SCALE, TIE_MARGIN, Formats
from dragon_ms.ops.low_bit.common.quantisers import round_away, weight_codes


def _peaks(values: Array) -> Array:
    return np.abs(values).max(axis=(0, 3), keepdims=True)


def rounded_weight(formats: Formats, weight: Array, scale: Array) -> Array:
    bits = formats.weight_bits
    if bits == FLOAT_BITS:
        return weight
    return scale.astype(np.float64) * weight_codes(weight.astype(np.float32), scale.astype(np.float32), bits)


def rounded(values: Array, levels: int) -> Array:
    """[H or 1, B, T, features], with one scale a token."""
    if not levels:
        return values
    scale = np.maximum(_peaks(values) / levels, SMALLEST_SCALE)
    return scale * round_away(values / scale, TIE_MARGIN)


def saved(formats: Formats, values: Array) -> Array:
    """A product's input as its backward pass sees it."""
    values, bits = rounded(values, formats.input_levels), formats.saved_bits
    if bits == 16:
        scale = np.maximum(_peaks(values) / 2**15, SMALLEST_SCALE)
        return scale * (values / scale).astype(np.float16)
    return values if bits == FLOAT_BITS else rounded(values, 2 ** (bits - 1) - 1)


def drive(formats: Formats, vectors: Array, weight: Array, scale: Array, threshold: float) -> Array:
    # Rounded, so that a sum of codes that is exactly zero does not fire.
    return (rounded(vectors, formats.input_levels) @ rounded_weight(formats, weight, scale)[:, None]).round(
        12
    ) - threshold


def fire(formats: Formats, vectors: Array, weight: Array, scale: Array, threshold: float) -> Array:
    return rounded(np.maximum(drive(formats, vectors, weight, scale, threshold), 0), formats.output_levels)


def product_backward(
    formats: Formats, vectors: Array, weight: Array, scale: Array, d_out: Array
) -> tuple[Array, Array]:
    """The gradients of the vectors and of the weight, for `d_out` [H, B, T, columns]."""
    d_vectors = np.einsum("hbtj,hij->hbti", d_out, rounded_weight(formats, weight, scale))
    inputs = np.broadcast_to(saved(formats, vectors), d_vectors.shape)
    d_weight = np.einsum("hbti,hbtj->hij", inputs, d_out)
    return d_vectors if len(vectors) == len(weight) else d_vectors.sum(0, keepdims=True), d_weight
