import numpy as np

from dragon_ms.ops.bdh.gate_decode import GateDecodeSpec
from dragon_ms.ops.core.dropout import keep_mask
from dragon_ms.ops.core.reference import Array


def _gate(spec: GateDecodeSpec, a: Array, encoder_v: Array) -> Array:
    return np.maximum(a @ encoder_v[:, None] - spec.threshold, 0)


def _dropout_factor(spec: GateDecodeSpec, token_keys: Array | None, neuron_keys: Array) -> Array | float:
    return 1.0 if token_keys is None else keep_mask(token_keys, neuron_keys, spec.dropout) / (1 - spec.dropout)


def forward(
    spec: GateDecodeSpec,
    x: Array,
    a: Array,
    encoder_v: Array,
    decoder: Array,
    token_keys: Array | None,
    neuron_keys: Array,
) -> Array:
    y = x * _gate(spec, a, encoder_v) * _dropout_factor(spec, token_keys, neuron_keys)
    return (y @ decoder[:, None]).sum(0)


def backward(
    spec: GateDecodeSpec,
    x: Array,
    a: Array,
    encoder_v: Array,
    decoder: Array,
    token_keys: Array | None,
    neuron_keys: Array,
    d_output: Array,
) -> tuple[Array, Array, Array, Array]:
    """The gradients of x, a, encoder_v and decoder."""
    g, factor = _gate(spec, a, encoder_v), _dropout_factor(spec, token_keys, neuron_keys)
    d_product = np.einsum("btd,hnd->hbtn", d_output, decoder) * factor
    d_drive = d_product * x * (g > 0)
    d_a = np.einsum("hbtn,hdn->hbtd", d_drive, encoder_v)
    return (
        d_product * g * (x > 0),
        d_a.sum(0, keepdims=True) if spec.shared_read else d_a,
        np.einsum("hbtd,hbtn->hdn", np.broadcast_to(a, d_a.shape), d_drive),
        np.einsum("hbtn,btd->hnd", x * g * factor, d_output),
    )
