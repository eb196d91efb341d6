"""causal_conv(x [B, T, C], weight [C, K], bias [C], resets, lengths, state) -> (*parts of o, state).

The depthwise convolution in front of Mamba-1 and Mamba-2 and, without its SiLU, of a gated BDH. Token by token:

    window = (window[1:], x),  then  o = silu(sum(window weight) + bias)

`state` is the window, [B, C, K], oldest first. `resets` and `lengths` act as in `decayed_attention`. The channels of o
come cut into parts, which a kernel writes where they belong rather than copying them there.
"""

from dataclasses import dataclass

import numpy as np

from dragon_ms.ops.core.reference import Array, silu, silu_slope, token_flags
from dragon_ms.ops.core.spec import OperatorSpec


@dataclass(frozen=True, kw_only=True)
class CausalConvSpec(OperatorSpec):
    operator = "causal_conv"
    optional = True

    widths: tuple[int, ...]  # of the one or three parts; they add up to C
    taps: int
    linear: bool = False  # leaves the SiLU out

    def forward(
        self, x: Array, weight: Array, bias: Array, resets: Array, lengths: Array, state: Array
    ) -> tuple[Array, ...]:
        """Returns the parts of the output and the final window."""
        real, keep = token_flags(resets, lengths)
        windows = _windows(x, real, keep, state)
        sums = (windows * weight).sum(-1) + bias
        output = (sums if self.linear else silu(sums)) * real[..., None]
        return *np.split(output, np.cumsum(self.widths)[:-1], axis=-1), windows[:, -1]

    def backward(
        self,
        x: Array,
        weight: Array,
        bias: Array,
        resets: Array,
        lengths: Array,
        state: Array,
        *d_results: Array,
    ) -> tuple[Array, Array, Array, Array]:
        """Returns the gradients of x, weight, bias and the initial window."""
        *d_parts, d_window = d_results
        d_output = np.concatenate(d_parts, axis=-1)
        real, keep = token_flags(resets, lengths)
        windows = _windows(x, real, keep, state)
        d_sum = d_output * real[..., None] * (1 if self.linear else silu_slope((windows * weight).sum(-1) + bias))
        d_x = np.zeros(x.shape)
        for t in reversed(range(x.shape[1])):
            d_window = d_window + d_sum[:, t, :, None] * weight
            d_x[:, t] = d_window[..., -1] * real[:, t, None]
            unshifted = np.pad(d_window[..., :-1], ((0, 0), (0, 0), (1, 0))) * keep[:, t, None, None]
            d_window = np.where(real[:, t, None, None], unshifted, d_window)
        return d_x, np.einsum("btc,btck->ck", d_sum, windows), d_sum.sum((0, 1)), d_window


def _windows(x: Array, real: Array, keep: Array, window: Array) -> Array:
    """The window after each token, [B, T, C, K]."""
    windows = []
    for t in range(x.shape[1]):
        shifted = np.concatenate([window[..., 1:] * keep[:, t, None, None], x[:, t, :, None]], axis=-1)
        window = np.where(real[:, t, None, None], shifted, window)
        windows.append(window)
    return np.stack(windows, axis=1)
