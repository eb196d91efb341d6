"""pack(x [H, B, T, N]) -> (x for the memory, x for the gate), as `encode` gives them, for an x that is made elsewhere.

x must not be negative, and a form may leave its gradient zero wherever x is zero.
"""

from dataclasses import dataclass

from dragon_ms.ops.core.spec import OperatorSpec


@dataclass(frozen=True, kw_only=True)
class PackSpec(OperatorSpec):
    operator = "pack"
    optional = True
