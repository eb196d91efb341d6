"""gated_norm(o [B, T, I], z [B, T, I], weight [I]) -> [B, T, I]: the gate behind every Mamba scan.

norm "none"     o silu(z)                           Mamba-1 and Mamba-3; `weight` is not read
norm "before"   rms_normalize(o) weight silu(z)     Mamba-2
norm "after"    rms_normalize(o silu(z)) weight     the published Mamba-2
"""

from dataclasses import dataclass
from typing import Literal

from dragon_ms.ops.core.spec import OperatorSpec


@dataclass(frozen=True, kw_only=True)
class GatedNormSpec(OperatorSpec):
    operator = "gated_norm"
    optional = True

    norm: Literal["none", "before", "after"] = "none"
    groups: int = 1  # equal runs of channels, each normalised on its own
    eps: float = 1e-5
