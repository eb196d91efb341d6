"""causal_conv(x [B, T, C], weight [C, K], bias [C], resets, lengths, state) -> (*parts of o, state).

The depthwise convolution in front of Mamba-1 and Mamba-2. Token by token:

    window = (window[1:], x),  then  o = silu(sum(window weight) + bias)

`state` is the window, [B, C, K], oldest first. `resets` and `lengths` act as in `decayed_attention`. The channels of o
come cut into parts, which a fused form writes where they belong rather than copying them there.
"""

from dataclasses import dataclass

from dragon_ms.ops.core.spec import OperatorSpec


@dataclass(frozen=True, kw_only=True)
class CausalConvSpec(OperatorSpec):
    operator = "causal_conv"
    optional = True

    widths: tuple[int, ...]  # of the one or three parts; they add up to C
    taps: int
