"""Decayed attention, token by token in float64."""

import numpy as np

from dragon_ms.ops.core.reference import Array
from dragon_ms.ops.core.reference_math import sum_to, token_flags
from dragon_ms.ops.ssm.decayed_attention import DecayedAttentionSpec


def _run(q: Array, k: Array, v: Array, log_decay: Array, real: Array, keep: Array, state: Array) -> list[Array]:
    """The state [H, B, K, V] that each token reads, followed by the final one."""
    decay = np.broadcast_to(np.exp(log_decay * real[..., None]), q.shape)
    states = [state.swapaxes(0, 1)]
    for t in range(q.shape[2]):
        states[t] = states[t] * keep[:, t, None, None]
        written = real[:, t, None, None] * k[:, :, t, :, None] * v[:, :, t, None, :]
        states.append(decay[:, :, t, :, None] * states[t] + written)
    return states


def forward(
    spec: DecayedAttentionSpec,
    q: Array,
    k: Array,
    v: Array,
    log_decay: Array,
    resets: Array,
    lengths: Array,
    state: Array,
) -> tuple[Array, Array]:
    """Returns the output [H, B, T, V] and the final state."""
    real, keep = token_flags(resets, lengths)
    *seen, final = _run(q, k, v, log_decay, real, keep, state)
    output = np.stack([np.einsum("hbk,hbkv->hbv", q[:, :, t], rho) for t, rho in enumerate(seen)], axis=2)
    return output * real[..., None], final.swapaxes(0, 1)


def backward(
    spec: DecayedAttentionSpec,
    q: Array,
    k: Array,
    v: Array,
    log_decay: Array,
    resets: Array,
    lengths: Array,
    state: Array,
    d_output: Array,
    d_final: Array,
) -> tuple[Array, Array, Array, Array, Array]:
    """Returns the gradients of q, k, v, log_decay and the initial state."""
    real, keep = token_flags(resets, lengths)
    seen = _run(q, k, v, log_decay, real, keep, state)
    decay = np.broadcast_to(np.exp(log_decay * real[..., None]), q.shape)
    d_output = d_output * real[..., None]
    d_q, d_k, d_decay, d_v = np.zeros(q.shape), np.zeros(q.shape), np.zeros(q.shape), np.zeros(d_output.shape)
    d_rho = d_final.swapaxes(0, 1)
    for t in reversed(range(q.shape[2])):
        d_written = d_rho * real[:, t, None, None]
        d_k[:, :, t] = (d_written * v[:, :, t, None, :]).sum(-1)
        d_v[:, :, t] = (d_written * k[:, :, t, :, None]).sum(-2)
        d_decay[:, :, t] = (d_written * seen[t]).sum(-1)
        d_q[:, :, t] = (seen[t] * d_output[:, :, t, None, :]).sum(-1)
        d_rho = decay[:, :, t, :, None] * d_rho + q[:, :, t, :, None] * d_output[:, :, t, None, :]
        d_rho = d_rho * keep[:, t, None, None]
    return d_q, d_k, sum_to(d_v, v.shape), sum_to(d_decay * decay, log_decay.shape), d_rho.swapaxes(0, 1)
