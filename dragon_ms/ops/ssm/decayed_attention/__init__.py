"""decayed_attention(q, k, v, log_decay, resets, lengths, state) -> (o [H, B, T, V], state).

The core of RWKV8, Mamba-2 and Mamba-3. For each head, token by token:

    o = q rho,  then  rho = exp(log_decay) rho + outer(k, v)

q and k are [H, B, T, K], v is [H or 1, B, T, V], and `state` is rho, [B, H, K, V]. `log_decay` is never positive, and
is either [H, B, T, 1], by token, or [H, 1, 1, K], by key. rho is cleared before each token where `resets` [B, T] is 1.
Tokens past a row's entry in `lengths` [B] are padding: they output zero, and neither write, decay nor reset.

`normalized_attention` and `state_space_dual` stand on this operator. Their C++ forms share `rows.h` instead.
"""

from dataclasses import dataclass

from dragon_ms.ops.core.spec import OperatorSpec


@dataclass(frozen=True, kw_only=True)
class DecayedAttentionSpec(OperatorSpec):
    operator = "decayed_attention"

    heads: int
    key_width: int
    value_width: int
    by_key: bool  # RWKV8: decay by key, v shared, heads and keys sharded. Otherwise Mamba: only rows are sharded
    chunk_size: int = 64  # of the plain form, with decay by token

    def axes(self, by_key_axes: str) -> str:
        """An operand's logical axes, given as RWKV8 has them."""
        return by_key_axes if self.by_key else by_key_axes.replace("h", "_").replace("n", "_")
