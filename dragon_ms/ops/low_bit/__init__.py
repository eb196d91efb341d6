"""The operators of a quantised BDH layer. Their references work on dequantised values.

Every implementation multiplies the codes and applies the scales afterwards. Sums of codes are exact in float32 and in
int32 alike, so a product has the same bits from floating-point and integer kernels, and from master and packed weights.
Gradients pass straight through the rounding.
"""

# These specs extend those of the operators that they stand in for, but also take scales.
# mypy: disable-error-code="override"

from dataclasses import dataclass

import numpy as np

from dragon_ms.ops.bdh.encode import EncodeSpec
from dragon_ms.ops.bdh.gate_decode import GateDecodeSpec
from dragon_ms.ops.core.dropout import keep_mask
from dragon_ms.ops.core.reference import Array
from dragon_ms.ops.core.spec import OperatorSpec
from dragon_ms.ops.low_bit.formats import (
    FLOAT_BITS,
    SCALE_FACTORS,
    SMALLEST_SCALE,
    TIE_MARGIN,
    Formats,
    round_away,
    weight_codes,
)


@dataclass(frozen=True, kw_only=True)
class LowBitScaleSpec(OperatorSpec):
    """low_bit_scale(weight) -> [1]: the scale of a weight's codes, from its mean magnitude. It has no gradient."""

    operator = "low_bit_scale"

    axes: str  # `hdn` or `hnd`
    shape: tuple[int, ...]
    bits: int

    def forward(self, weight: Array) -> Array:
        return np.array([max(SCALE_FACTORS[self.bits] * np.abs(weight).mean(), SMALLEST_SCALE)])


@dataclass(frozen=True, kw_only=True)
class LowBitEncodeSpec(EncodeSpec):
    """low_bit_encode(u, encoder, scale) -> x = Q(relu(Q(u) Q(encoder) - threshold)).

    It stands in for `encode`, and gives x in the same format. `scale` [1] is the encoder's.
    """

    operator = "low_bit_encode"

    formats: Formats

    def forward(self, u: Array, encoder: Array, scale: Array) -> Array:
        return fire(self.formats, u[None], encoder, scale, self.threshold)

    def backward(self, u: Array, encoder: Array, scale: Array, d_x: Array) -> tuple[Array, Array]:
        d_drive = d_x * (drive(self.formats, u[None], encoder, scale, self.threshold) > 0)
        d_u, d_encoder = product_backward(self.formats, u[None], encoder, scale, d_drive)
        return d_u[0], d_encoder


@dataclass(frozen=True, kw_only=True)
class LowBitGateDecodeSpec(GateDecodeSpec):
    """low_bit_gate_decode(x, a, encoder_v, decoder, gate_scale, decoder_scale, token_keys, neuron_keys).

        g = Q(relu(Q(a) Q(encoder_v) - threshold)),  y = dropout(x g),  output = the sum over heads of Q(y) Q(decoder)

    It stands in for `gate_decode`, with the same results. The scales, each [1], are those of the two weights.
    """

    operator = "low_bit_gate_decode"

    gate_formats: Formats
    decoder_formats: Formats

    def forward(
        self,
        x: Array,
        a: Array,
        encoder_v: Array,
        decoder: Array,
        gate_scale: Array,
        decoder_scale: Array,
        token_keys: Array,
        neuron_keys: Array,
    ) -> Array:
        survival = keep_mask(token_keys, neuron_keys, self.dropout) / (1 - self.dropout)
        y = x * fire(self.gate_formats, a, encoder_v, gate_scale, self.threshold) * survival
        formats = self.decoder_formats
        return np.einsum(
            "hbtn,hnd->btd", rounded(y, formats.input_levels), rounded_weight(formats, decoder, decoder_scale)
        )

    def backward(
        self,
        x: Array,
        a: Array,
        encoder_v: Array,
        decoder: Array,
        gate_scale: Array,
        decoder_scale: Array,
        token_keys: Array,
        neuron_keys: Array,
        d_output: Array,
    ) -> tuple[Array, Array, Array, Array]:
        """Where the saved a has lost bits, the C++ operator also takes g from it, and so differs by that loss."""
        survival = keep_mask(token_keys, neuron_keys, self.dropout) / (1 - self.dropout)
        gate = self.gate_formats, a, encoder_v, gate_scale
        g = fire(*gate, self.threshold)
        d_heads = np.broadcast_to(d_output, (self.heads, *d_output.shape))
        d_y, d_decoder = product_backward(self.decoder_formats, x * g * survival, decoder, decoder_scale, d_heads)
        d_a, d_encoder_v = product_backward(*gate, d_y * survival * x * (drive(*gate, self.threshold) > 0))
        return d_y * survival * g, d_a, d_encoder_v, d_decoder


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
