"""normalized_attention(x, u, log_decay, resets, lengths, rho, nu) -> (a [H, B, T, D], rho, nu).

RWKV8's memory. Each neuron n keeps a decayed sum of the values it fired on, and of how much it fired. For each head,
token by token, with d = exp(log_decay):

    a = sum_n x_n rho_n / (nu_n + EPSILON) / (sum_n x_n + EPSILON)
    then  rho_n = d_n rho_n + x_n u,  nu_n = d_n nu_n + x_n

x is [H, B, T, N], u is [B, T, D], `log_decay` is [H, N], rho is [B, H, N, D] and nu is [B, H, N]. `resets` and
`lengths` act as in `decayed_attention`. If rho and nu are None, they start empty and None is returned for them. x is a
ReLU's output, so its gradient may be left zero wherever x is zero.
"""

from dataclasses import dataclass

import numpy as np

from dragon_ms.ops.core.reference import Array, token_flags
from dragon_ms.ops.core.spec import NeuronSpec
from dragon_ms.ops.ssm.decayed_attention import DecayedAttentionSpec

EPSILON = 1e-6


@dataclass(frozen=True, kw_only=True)
class NormalizedAttentionSpec(NeuronSpec):
    operator = "normalized_attention"

    @property
    def core(self) -> DecayedAttentionSpec:
        # A neuron that has not fired yet reads with x / EPSILON, which float16 cannot hold.
        dtype = "float32" if self.compute_dtype == "float16" else self.compute_dtype
        return DecayedAttentionSpec(
            heads=self.heads, key_width=self.neurons, value_width=self.width, by_key=True, compute_dtype=dtype
        )

    def forward(
        self,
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
        read, final_rho = self.core.forward(
            x / (seen + EPSILON), x, u[None], log_decay[:, None, None], resets, lengths, rho
        )
        return read / (x.sum(-1, keepdims=True) + EPSILON), final_rho, final_nu

    def backward(
        self,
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
        d_q, d_x, d_u, d_log_decay, d_rho = self.core.backward(
            q, x, u[None], log_decay[:, None, None], resets, lengths, rho, d_read, d_final_rho
        )
        output = self.forward(x, u, log_decay, resets, lengths, rho, nu)[0]
        d_x += d_q / (seen + EPSILON) - (d_read * output).sum(-1, keepdims=True)
        d_seen = -d_q * q / (seen + EPSILON)
        d_log_decay, d_nu = d_log_decay[:, 0, 0], d_final_nu.swapaxes(0, 1)
        for t in reversed(range(x.shape[2])):
            d_written = d_nu * real[:, t, None]
            d_x[:, :, t] += d_written
            d_log_decay += (d_written * seen[:, :, t]).sum(1) * decay
            d_nu = np.where(real[:, t, None], (decay[:, None] * d_nu + d_seen[:, :, t]) * keep[:, t, None], d_nu)
        return d_x, d_u[0], d_log_decay, d_rho, d_nu.swapaxes(0, 1)


def _masses(x: Array, decay: Array, real: Array, keep: Array, nu: Array) -> tuple[Array, Array]:
    """The nu that each token reads, [H, B, T, N], and the final one."""
    seen, nu = np.zeros(x.shape), nu.swapaxes(0, 1)
    for t in range(x.shape[2]):
        seen[:, :, t] = nu * keep[:, t, None]
        nu = np.where(real[:, t, None], decay[:, None] * seen[:, :, t] + x[:, :, t], nu)
    return seen, nu.swapaxes(0, 1)
