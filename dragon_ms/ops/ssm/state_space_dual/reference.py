"""The scan of Mamba-2 and Mamba-3 in float64, on the token-by-token core."""

import numpy as np

from dragon_ms.ops.core.reference import Array
from dragon_ms.ops.core.reference_math import token_flags
from dragon_ms.ops.ssm.decayed_attention import reference as core
from dragon_ms.ops.ssm.state_space_dual import StateSpaceDualSpec


def _heads_first(heads: int, *arrays: Array) -> list[Array]:
    """[B, T, groups or heads, width or nothing] to [J, B, T, width or 1]."""
    wide = [a.reshape(*a.shape[:3], -1) for a in arrays]
    return [np.repeat(a, heads // a.shape[2], axis=2).transpose(2, 0, 1, 3) for a in wide]


def _tokens_first(array: Array, like: Array) -> Array:
    """The gradient of `_heads_first`."""
    shape = np.shape(like)
    grouped = array.reshape(shape[2], -1, *array.shape[1:]).sum(1)
    return grouped.transpose(1, 2, 0, 3).reshape(shape)


def forward(
    spec: StateSpaceDualSpec,
    q: Array,
    k: Array,
    v: Array,
    log_decay: Array,
    write: Array,
    own: Array,
    skip: Array,
    resets: Array,
    lengths: Array,
    state: Array,
) -> tuple[Array, Array]:
    """Returns the output [B, T, J, P] and the final state."""
    q, k, v, log_decay, write, own = _heads_first(spec.heads, q, k, v, log_decay, write, own)
    real = token_flags(resets, lengths)[0][..., None]
    past, final = core.forward(
        spec.core, q * np.exp(log_decay), k * write, v, log_decay, resets, lengths, state.swapaxes(2, 3)
    )
    direct = own * (q * k).sum(-1, keepdims=True) + skip[:, None, None, None]
    return (past + real * direct * v).transpose(1, 2, 0, 3), final.swapaxes(2, 3)


def backward(
    spec: StateSpaceDualSpec,
    q: Array,
    k: Array,
    v: Array,
    log_decay: Array,
    write: Array,
    own: Array,
    skip: Array,
    resets: Array,
    lengths: Array,
    state: Array,
    d_output: Array,
    d_final: Array,
) -> tuple[Array, ...]:
    """Returns the gradients of q, k, v, log_decay, write, own, skip and the initial state."""
    inputs = q, k, v, log_decay, write, own
    q, k, v, log_decay, write, own, d_output = _heads_first(spec.heads, *inputs, d_output)
    d_output = d_output * token_flags(resets, lengths)[0][..., None]
    decay, score = np.exp(log_decay), (q * k).sum(-1, keepdims=True)
    d_read, d_key, d_v, d_log_decay, d_state = core.backward(
        spec.core,
        q * decay,
        k * write,
        v,
        log_decay,
        resets,
        lengths,
        state.swapaxes(2, 3),
        d_output,
        d_final.swapaxes(2, 3),
    )
    d_direct = (d_output * v).sum(-1, keepdims=True)
    gradients = (
        d_read * decay + d_direct * own * k,
        d_key * write + d_direct * own * q,
        d_v + (own * score + skip[:, None, None, None]) * d_output,
        d_log_decay + (d_read * q * decay).sum(-1, keepdims=True),
        (d_key * k).sum(-1, keepdims=True),
        d_direct * score,
    )
    return *map(_tokens_first, gradients, inputs), d_direct.sum((1, 2, 3)), d_state.swapaxes(2, 3)
