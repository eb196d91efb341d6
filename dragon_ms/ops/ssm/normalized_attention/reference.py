"""RWKV8's memory in float64, on the token-by-token core."""

import numpy as np

from dragon_ms.ops.core.reference import Array
from dragon_ms.ops.core.reference_math import token_flags
from dragon_ms.ops.ssm.decayed_attention import reference as core
from dragon_ms.ops.ssm.normalized_attention import EPSILON, NormalizedAttentionSpec


def _masses(x: Array, decay: Array, real: Array, keep: Array, nu: Array) -> tuple[Array, Array]:
    """The nu that each token reads, [H, B, T, N], and the final one."""
    seen, nu = np.zeros(x.shape), nu.swapaxes(0, 1)
    for t in range(x.shape[2]):
        seen[:, :, t] = nu * keep[:, t, None]
        nu = np.where(real[:, t, None], decay[:, None] * seen[:, :, t] + x[:, :, t], nu)
    return seen, nu.swapaxes(0, 1)


def forward(
    spec: NormalizedAttentionSpec,
    x: Array,
    u: Array,
    log_decay: Array,
    resets: Array,
    lengths: Array,
    rho: Array,
    nu: Array,
) -> tuple[Array, Array, Array]:
    """Returns the output [H, B, T, D], the final rho and the final nu."""
    seen, final_nu = _masses(x, np.exp(log_decay), *token_flags(resets, lengths), nu)
    read, final_rho = core.forward(
        spec.core, x / (seen + EPSILON), x, u[None], log_decay[:, None, None], resets, lengths, rho
    )
    return read / (x.sum(-1, keepdims=True) + EPSILON), final_rho, final_nu


def backward(
    spec: NormalizedAttentionSpec,
    x: Array,
    u: Array,
    log_decay: Array,
    resets: Array,
    lengths: Array,
    rho: Array,
    nu: Array,
    d_output: Array,
    d_final_rho: Array,
    d_final_nu: Array,
) -> tuple[Array, Array, Array, Array, Array]:
    """Returns the gradients of x, u, log_decay and the initial rho and nu."""
    real, keep = token_flags(resets, lengths)
    decay = np.exp(log_decay)
    seen, _ = _masses(x, decay, real, keep, nu)
    q = x / (seen + EPSILON)
    d_read = d_output / (x.sum(-1, keepdims=True) + EPSILON)
    d_q, d_x, d_u, d_log_decay, d_rho = core.backward(
        spec.core, q, x, u[None], log_decay[:, None, None], resets, lengths, rho, d_read, d_final_rho
    )
    output = forward(spec, x, u, log_decay, resets, lengths, rho, nu)[0]
    d_x += d_q / (seen + EPSILON) - (d_read * output).sum(-1, keepdims=True)
    d_seen = -d_q * q / (seen + EPSILON)
    d_log_decay, d_nu = d_log_decay[:, 0, 0], d_final_nu.swapaxes(0, 1)
    for t in reversed(range(x.shape[2])):
        d_written = d_nu * real[:, t, None]
        d_x[:, :, t] += d_written
        d_log_decay += (d_written * seen[:, :, t]).sum(1) * decay
        d_nu = np.where(real[:, t, None], (decay[:, None] * d_nu + d_seen[:, :, t]) * keep[:, t, None], d_nu)
    return d_x, d_u[0], d_log_decay, d_rho, d_nu.swapaxes(0, 1)
