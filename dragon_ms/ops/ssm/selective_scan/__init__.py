"""selective_scan(v, delta, b, c, rate, delta_bias, skip, resets, lengths, state) -> (o [B, T, I], state).

The scan of Mamba-1, in which every element of the state has a decay of its own at every token:

    step = softplus(delta + delta_bias),  rho = exp(step rate) rho + outer(step v, b),  then  o = rho c + skip v

v and `delta` are [B, T, I], and b and c are [B, T, S]. `rate` [I, S] is never positive. `delta_bias` and `skip` are
[I], and `state` is rho, [B, I, S]. `resets` and `lengths` act as in `decayed_attention`.
"""

from dataclasses import dataclass

from dragon_ms.ops.core.spec import OperatorSpec


@dataclass(frozen=True, kw_only=True)
class SelectiveScanSpec(OperatorSpec):
    operator = "selective_scan"

    channels: int
    state_size: int
