"""state_space_dual(q, k, v, log_decay, write, own, skip, resets, lengths, state) -> (o [B, T, J, P], state).

The scan of Mamba-2 and Mamba-3. For each of J heads, token by token:

    rho = exp(log_decay) rho,  o = rho q + (own (q . k) + skip) v,  then  rho = rho + write outer(v, k)

Mamba-2 has own = write; Mamba-3's trapezoid rule makes them differ. q and k are [B, T, G, S], and head j uses group
j G // J. v is [B, T, J, P]. `log_decay`, which is never positive, `write` and `own` are [B, T, J], and `skip` is [J].
`state` is rho, [B, J, P, S]. `resets` and `lengths` act as in `decayed_attention`.
"""

from dataclasses import dataclass

from dragon_ms.ops.core.spec import OperatorSpec
from dragon_ms.ops.ssm.decayed_attention import DecayedAttentionSpec


@dataclass(frozen=True, kw_only=True)
class StateSpaceDualSpec(OperatorSpec):
    operator = "state_space_dual"

    heads: int
    groups: int
    head_width: int
    state_size: int
    chunk_size: int = 64

    @property
    def core(self) -> DecayedAttentionSpec:
        return DecayedAttentionSpec(
            heads=self.heads,
            key_width=self.state_size,
            value_width=self.head_width,
            by_key=False,
            chunk_size=self.chunk_size,
            compute_dtype=self.compute_dtype,
        )
