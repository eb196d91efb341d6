"""normalized_attention(x, u, log_decay, resets, lengths, rho, nu) -> (a [H, B, T, D], rho, nu).

RWKV8's memory. Each neuron n keeps a decayed sum of the values it fired on, and of how much it fired. For each head,
token by token, with d = exp(log_decay):

    a = sum_n x_n rho_n / (nu_n + EPSILON) / (sum_n x_n + EPSILON)
    then  rho_n = d_n rho_n + x_n u,  nu_n = d_n nu_n + x_n

x is [H, B, T, N], u is [B, T, D], `log_decay` is [H, N], rho is [B, H, N, D] and nu is [B, H, N]. `resets` and
`lengths` act as in `decayed_attention`. If rho and nu are None, they start empty and None is returned for them. x is a
ReLU's output, so a form may leave its gradient zero wherever x is zero.
"""

from dataclasses import dataclass

from dragon_ms.ops.core.spec import OperatorSpec
from dragon_ms.ops.ssm.decayed_attention import DecayedAttentionSpec

EPSILON = 1e-6


@dataclass(frozen=True, kw_only=True)
class NormalizedAttentionSpec(OperatorSpec):
    operator = "normalized_attention"

    heads: int
    width: int
    neurons: int  # of one head

    @property
    def core(self) -> DecayedAttentionSpec:
        # A neuron that has not fired yet reads with x / EPSILON, which float16 cannot hold.
        dtype = "float32" if self.compute_dtype == "float16" else self.compute_dtype
        return DecayedAttentionSpec(
            heads=self.heads, key_width=self.neurons, value_width=self.width, by_key=True, compute_dtype=dtype
        )
