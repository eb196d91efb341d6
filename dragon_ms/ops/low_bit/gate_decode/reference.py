import numpy as np

from dragon_ms.ops.core.dropout import keep_mask
from dragon_ms.ops.core.reference import Array
from dragon_ms.ops.low_bit.common.reference import drive, fire, product_backward, rounded, rounded_weight
from dragon_ms.ops.low_bit.gate_decode import LowBitGateDecodeSpec


def forward(
    spec: LowBitGateDecodeSpec,
    x: Array,
    a: Array,
    encoder_v: Array,
    decoder: Array,
    gate_scale: Array,
    decoder_scale: Array,
    token_keys: Array,
    neuron_keys: Array,
) -> Array:
    survival = keep_mask(token_keys, neuron_keys, spec.dropout) / (1 - spec.dropout)
    y = x * fire(spec.gate_formats, a, encoder_v, gate_scale, spec.threshold) * survival
    formats = spec.decoder_formats
    return np.einsum("hbtn,hnd->btd", rounded(y, formats.input_levels), rounded_weight(formats, decoder, decoder_scale))


def backward(
    spec: LowBitGateDecodeSpec,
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
    """Where the saved a has lost bits, the C++ form also takes g from it, and so differs by that loss."""
    survival = keep_mask(token_keys, neuron_keys, spec.dropout) / (1 - spec.dropout)
    gate = spec.gate_formats, a, encoder_v, gate_scale
    g = fire(*gate, spec.threshold)
    d_heads = np.broadcast_to(d_output, (spec.heads, *d_output.shape))
    d_y, d_decoder = product_backward(spec.decoder_formats, x * g * survival, decoder, decoder_scale, d_heads)
    d_a, d_encoder_v = product_backward(*gate, d_y * survival * x * (drive(*gate, spec.threshold) > 0))
    return d_y * survival * g, d_a, d_encoder_v, d_decoder
