"""linear_attention(x, u, frequencies, positions, resets, lengths, state, gates) -> (a [H, B, T, D], state).

For each head, token by token, with q the position-encoded x:

    a = q rho,  then  rho = forget rho + write outer(q, u)

Both factors are the head's fixed decay, unless `gates` [H, B, 2, T] gives their logarithms, at most 0, for each token.
x is [H, B, T, N] and u is [B, T, D]. `frequencies` [N] are in cycles a token, and `positions` [B, T] are absolute.
rho is cleared before each token where `resets` [B, T] is 1. Tokens past a row's entry in `lengths` [B] are padding:
they read, but neither write, decay nor reset. `state` is rho, [B, H, N, D], or [B, H, 2N, D] under pope, whose cosine
and sine rows alternate. A state of None starts empty and returns None. x is a ReLU's output, so its gradient may be
left zero wherever x is zero.
"""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from dragon_ms.ops.core.reference import Array
from dragon_ms.ops.core.spec import NeuronSpec

ROTATION_CODES = {"none": 0, "rope": 1, "pope": 2}  # for the C++ operators


@dataclass(frozen=True, kw_only=True)
class LinearAttentionSpec(NeuronSpec):
    operator = "linear_attention"

    rotation: Literal["rope", "pope", "none"]
    log_decay: tuple[float, ...] | None  # of each head; at most 0. None: the calls bring gates
    one_chunk: bool = False  # score the whole call at once, whatever its length

    @property
    def core(self) -> "LinearAttentionSpec":
        """As it is computed. Its sums over neurons and tokens are not normalised, and outgrow float16's range."""
        return replace(self, compute_dtype="float32") if self.compute_dtype == "float16" else self

    @property
    def gated(self) -> bool:
        return self.log_decay is None

    @property
    def features(self) -> int:
        """The length of q."""
        return 2 * self.neurons if self.rotation == "pope" else self.neurons

    def on_rank(self, head_parts: int, neuron_parts: int) -> "LinearAttentionSpec":
        heads = self.heads // head_parts
        log_decay = self.log_decay and self.log_decay[:heads]
        return replace(self, heads=heads, neurons=self.neurons // neuron_parts, log_decay=log_decay)

    def describe(self, carried: bool) -> list[str]:
        options = {self.rotation: self.rotation != "none", "decay": any(self.log_decay or ())}
        options |= {"gates": self.gated, "state": carried}
        return super().describe(carried) + [name for name, applies in options.items() if applies]

    def rotate(self, x: Array, frequencies: Array, positions: Array) -> Array:
        """q [H, B, T, features]."""
        angles = _angles(frequencies, positions)
        if self.rotation == "rope":
            return _turn_pairs(x, angles)
        if self.rotation == "pope":
            size = np.logaddexp(x, 0)
            return np.stack([size * np.cos(angles), size * np.sin(angles)], -1).reshape(*x.shape[:-1], -1)
        return x

    def rotate_backward(self, x: Array, frequencies: Array, positions: Array, d_q: Array) -> Array:
        angles = _angles(frequencies, positions)
        if self.rotation == "rope":
            return _turn_pairs(d_q, -angles)
        if self.rotation == "pope":
            return (d_q[..., 0::2] * np.cos(angles) + d_q[..., 1::2] * np.sin(angles)) / (1 + np.exp(-x))
        return d_q

    def _factors(self, u: Array, gates: Array | None) -> Array:
        """forget and write, [B, T, 2, H, 1, 1]."""
        if gates is None:
            gates = np.broadcast_to(
                np.reshape(self.log_decay or (), (-1, 1, 1, 1)), (self.heads, len(u), 2, u.shape[1])
            )
        return np.exp(gates).transpose(1, 3, 2, 0)[..., None, None]

    def forward(
        self,
        x: Array,
        u: Array,
        frequencies: Array,
        positions: Array,
        resets: Array,
        lengths: Array,
        state: Array,
        gates: Array | None = None,
    ) -> tuple[Array, Array]:
        q, factors = self.rotate(x, frequencies, positions), self._factors(u, gates)
        a, final = np.zeros((self.heads, *u.shape)), np.zeros(state.shape)
        for b in range(len(u)):
            *states, final[b] = _states_read(q[:, b], u[b], factors[b], resets[b], lengths[b], state[b])
            for t, rho in enumerate(states):
                a[:, b, t] = np.einsum("hn,hnd->hd", q[:, b, t], rho)
        return a, final

    def backward(
        self,
        x: Array,
        u: Array,
        frequencies: Array,
        positions: Array,
        resets: Array,
        lengths: Array,
        state: Array,
        *rest: Array,
    ) -> tuple[Array, ...]:
        """The gradients of x, u, the first state and any gates. `rest` is those gates, d_a and the final d_state."""
        gates, (d_a, d_final) = rest[0] if self.gated else None, rest[-2:]
        q, factors = self.rotate(x, frequencies, positions), self._factors(u, gates)
        d_q, d_u, d_state = np.zeros(q.shape), np.zeros(u.shape), np.zeros(state.shape)
        d_gates = np.zeros((self.heads, len(u), 2, u.shape[1]))
        for b in range(len(u)):
            states, d_rho = _states_read(q[:, b], u[b], factors[b], resets[b], lengths[b], state[b]), d_final[b]
            for t in reversed(range(u.shape[1])):
                if t < lengths[b]:
                    d_rho, d_written = factors[b, t] * d_rho
                    d_q[:, b, t] = d_written @ u[b, t]
                    d_u[b, t] = np.einsum("hn,hnd->d", q[:, b, t], d_written)
                    d_gates[:, b, 0, t] = np.einsum("hnd,hnd->h", d_rho, states[t])
                    d_gates[:, b, 1, t] = np.einsum("hn,hn->h", d_q[:, b, t], q[:, b, t])
                d_q[:, b, t] += np.einsum("hnd,hd->hn", states[t], d_a[:, b, t])
                d_rho = d_rho + q[:, b, t, :, None] * d_a[:, b, t, None]
                if t < lengths[b] and resets[b, t]:
                    d_rho = np.zeros_like(d_rho)
            d_state[b] = d_rho
        gradients = self.rotate_backward(x, frequencies, positions, d_q) * (x > 0), d_u, d_state
        return (*gradients, d_gates) if self.gated else gradients


def _states_read(q: Array, u: Array, factors: Array, resets: Array, length: int, rho: Array) -> list[Array]:
    """The rho [H, features, D] that each token of one row reads, and then the final one."""
    states = []
    for t, (forget, write) in enumerate(factors):
        if t < length and resets[t]:
            rho = np.zeros_like(rho)
        states.append(rho)
        if t < length:
            rho = forget * rho + write * q[:, t, :, None] * u[t]
    return [*states, rho]


def _angles(frequencies: Array, positions: Array) -> Array:
    return 2 * np.pi * (positions[..., None] * frequencies.astype(np.float64) % 1)


def _turn_pairs(values: Array, angles: Array) -> Array:
    turned = (values[..., 0::2] + 1j * values[..., 1::2]) * np.exp(1j * angles[..., 0::2])
    return np.stack([turned.real, turned.imag], -1).reshape(values.shape)
