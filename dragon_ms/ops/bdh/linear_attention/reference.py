import numpy as np

from dragon_ms.ops.bdh.linear_attention import LinearAttentionSpec
from dragon_ms.ops.core.reference import Array


def _angles(frequencies: Array, positions: Array) -> Array:
    return 2 * np.pi * (positions[..., None] * frequencies.astype(np.float64) % 1)


def _turn_pairs(values: Array, angles: Array) -> Array:
    turned = (values[..., 0::2] + 1j * values[..., 1::2]) * np.exp(1j * angles[..., 0::2])
    return np.stack([turned.real, turned.imag], -1).reshape(values.shape)


def rotate(spec: LinearAttentionSpec, x: Array, frequencies: Array, positions: Array) -> Array:
    """q [H, B, T, features]."""
    angles = _angles(frequencies, positions)
    if spec.rotation == "rope":
        return _turn_pairs(x, angles)
    if spec.rotation == "pope":
        size = np.logaddexp(x, 0)
        return np.stack([size * np.cos(angles), size * np.sin(angles)], -1).reshape(*x.shape[:-1], -1)
    return x


def rotate_backward(spec: LinearAttentionSpec, x: Array, frequencies: Array, positions: Array, d_q: Array) -> Array:
    angles = _angles(frequencies, positions)
    if spec.rotation == "rope":
        return _turn_pairs(d_q, -angles)
    if spec.rotation == "pope":
        return (d_q[..., 0::2] * np.cos(angles) + d_q[..., 1::2] * np.sin(angles)) / (1 + np.exp(-x))
    return d_q


def _states_read(spec: LinearAttentionSpec, q: Array, u: Array, resets: Array, length: int, rho: Array) -> list[Array]:
    """The rho [H, features, D] that each token of one row reads, and then the final one."""
    decay, states = np.exp(spec.log_decay)[:, None, None], []
    for t in range(len(u)):
        if t < length and resets[t]:
            rho = np.zeros_like(rho)
        states.append(rho)
        if t < length:
            rho = decay * (rho + q[:, t, :, None] * u[t])
    return [*states, rho]


def forward(
    spec: LinearAttentionSpec,
    x: Array,
    u: Array,
    frequencies: Array,
    positions: Array,
    resets: Array,
    lengths: Array,
    state: Array,
) -> tuple[Array, Array]:
    q = rotate(spec, x, frequencies, positions)
    a, final = np.zeros((spec.heads, *u.shape)), np.zeros(state.shape)
    for b in range(len(u)):
        *states, final[b] = _states_read(spec, q[:, b], u[b], resets[b], lengths[b], state[b])
        for t, rho in enumerate(states):
            a[:, b, t] = np.einsum("hn,hnd->hd", q[:, b, t], rho)
    return a, final


def backward(
    spec: LinearAttentionSpec,
    x: Array,
    u: Array,
    frequencies: Array,
    positions: Array,
    resets: Array,
    lengths: Array,
    state: Array,
    d_a: Array,
    d_final: Array,
) -> tuple[Array, Array, Array]:
    """The gradients of x, u and the first state."""
    q, decay = rotate(spec, x, frequencies, positions), np.exp(spec.log_decay)[:, None, None]
    d_q, d_u, d_state = np.zeros(q.shape), np.zeros(u.shape), np.zeros(state.shape)
    for b in range(len(u)):
        states, d_rho = _states_read(spec, q[:, b], u[b], resets[b], lengths[b], state[b]), d_final[b]
        for t in reversed(range(u.shape[1])):
            if t < lengths[b]:
                d_rho = decay * d_rho
                d_q[:, b, t] = d_rho @ u[b, t]
                d_u[b, t] = np.einsum("hn,hnd->d", q[:, b, t], d_rho)
            d_q[:, b, t] += np.einsum("hnd,hd->hn", states[t], d_a[:, b, t])
            d_rho = d_rho + q[:, b, t, :, None] * d_a[:, b, t, None]
            if t < lengths[b] and resets[b, t]:
                d_rho = np.zeros_like(d_rho)
        d_state[b] = d_rho
    return rotate_backward(spec, x, frequencies, positions, d_q) * (x > 0), d_u, d_state
