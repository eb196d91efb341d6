"""gated_norm(o [B, T, I], z [B, T, I], weight [I]) -> [B, T, I]: the gate behind every Mamba scan.

norm "none"     o silu(z)                           Mamba-1 and Mamba-3; `weight` is not read
norm "before"   rms_normalize(o) weight silu(z)     Mamba-2
norm "after"    rms_normalize(o silu(z)) weight     the published Mamba-2
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from dragon_ms.ops.core.reference import Array, silu, silu_slope
from dragon_ms.ops.core.spec import OperatorSpec


@dataclass(frozen=True, kw_only=True)
class GatedNormSpec(OperatorSpec):
    operator = "gated_norm"
    optional = True

    norm: Literal["none", "before", "after"] = "none"
    groups: int = 1  # equal runs of channels, each normalised on its own
    eps: float = 1e-5

    def forward(self, o: Array, z: Array, weight: Array) -> Array:
        gated = o * silu(z)
        if self.norm == "none":
            return gated
        measured = o if self.norm == "before" else gated
        return gated * weight / np.sqrt(_group_mean(measured**2, self.groups) + self.eps)

    def backward(self, o: Array, z: Array, weight: Array, d_output: Array) -> tuple[Array, Array, Array]:
        """Returns the gradients of o, z and weight."""
        if self.norm == "none":
            return d_output * silu(z), d_output * o * silu_slope(z), np.zeros(weight.shape)
        gated = o * silu(z)
        measured = o if self.norm == "before" else gated
        scale = 1.0 / np.sqrt(_group_mean(measured**2, self.groups) + self.eps)
        d_measured = -measured * scale**3 * _group_mean(d_output * gated * weight, self.groups)
        d_gated = d_output * weight * scale + (d_measured if self.norm == "after" else 0.0)
        d_o = d_gated * silu(z) + (d_measured if self.norm == "before" else 0.0)
        return d_o, d_gated * o * silu_slope(z), (d_output * gated * scale).sum((0, 1))


def _group_mean(z: Array, groups: int) -> Array:
    grouped = z.reshape(*z.shape[:-1], groups, -1)
    return np.broadcast_to(grouped.mean(-1, keepdims=True), grouped.shape).reshape(z.shape)
