"""selective_scan(v, delta, b, c, rate, delta_bias, skip, resets, lengths, state) -> (o [B, T, I], state).

The scan of Mamba-1, in which every element of the state has a decay of its own at every token:

    step = softplus(delta + delta_bias),  rho = exp(step rate) rho + outer(step v, b),  then  o = rho c + skip v

v and `delta` are [B, T, I], and b and c are [B, T, S]. `rate` [I, S] is never positive. `delta_bias` and `skip` are
[I], and `state` is rho, [B, I, S]. `resets` and `lengths` act as in `decayed_attention`.
"""

from dataclasses import dataclass

import numpy as np

from dragon_ms.ops.core.reference import Array, sigmoid, softplus, token_flags
from dragon_ms.ops.core.spec import OperatorSpec


@dataclass(frozen=True, kw_only=True)
class SelectiveScanSpec(OperatorSpec):
    operator = "selective_scan"

    channels: int
    state_size: int

    def describe(self, carried: bool) -> list[str]:
        return [f"{self.channels} x {self.state_size}"]

    def forward(
        self,
        v: Array,
        delta: Array,
        b: Array,
        c: Array,
        rate: Array,
        delta_bias: Array,
        skip: Array,
        resets: Array,
        lengths: Array,
        state: Array,
    ) -> tuple[Array, Array]:
        """Returns the output [B, T, I] and the final state."""
        real, keep = token_flags(resets, lengths)
        states = _run(v, softplus(delta + delta_bias) * real[..., None], b, rate, keep, state)
        output = np.einsum("tbis,bts->bti", np.stack(states[1:]), c) + skip * v
        return output * real[..., None], states[-1]

    def backward(
        self,
        v: Array,
        delta: Array,
        b: Array,
        c: Array,
        rate: Array,
        delta_bias: Array,
        skip: Array,
        resets: Array,
        lengths: Array,
        state: Array,
        d_output: Array,
        d_final: Array,
    ) -> tuple[Array, ...]:
        """Returns the gradients of v, delta, b, c, rate, delta_bias, skip and the initial state."""
        d_rho = d_final
        real, keep = token_flags(resets, lengths)
        step = softplus(delta + delta_bias) * real[..., None]
        states = _run(v, step, b, rate, keep, state)
        d_output = d_output * real[..., None]
        d_v, d_step, d_b, d_c, d_rate = skip * d_output, *(np.zeros(a.shape) for a in (step, b, c, rate))
        for t in reversed(range(v.shape[1])):
            d_c[:, t] = np.einsum("bi,bis->bs", d_output[:, t], states[t + 1])
            d_rho = d_rho + d_output[:, t, :, None] * c[:, t, None, :]
            d_b[:, t] = np.einsum("bi,bis->bs", step[:, t] * v[:, t], d_rho)
            d_written = np.einsum("bis,bs->bi", d_rho, b[:, t])
            d_rho = d_rho * keep[:, t, None, None] * np.exp(step[:, t, :, None] * rate)
            d_exponent = d_rho * states[t]
            d_v[:, t] += d_written * step[:, t]
            d_step[:, t] = d_written * v[:, t] + (d_exponent * rate).sum(-1)
            d_rate += np.einsum("bis,bi->is", d_exponent, step[:, t])
        d_delta = d_step * sigmoid(delta + delta_bias) * real[..., None]
        return d_v, d_delta, d_b, d_c, d_rate, d_delta.sum((0, 1)), (d_output * v).sum((0, 1)), d_rho


def _run(v: Array, step: Array, b: Array, rate: Array, keep: Array, state: Array) -> list[Array]:
    """The initial state, followed by the state after each token."""
    states = [state]
    for t in range(v.shape[1]):
        decay = keep[:, t, None, None] * np.exp(step[:, t, :, None] * rate)
        states.append(decay * states[t] + (step[:, t] * v[:, t])[..., None] * b[:, t, None, :])
    return states
