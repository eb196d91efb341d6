"""low_bit_scale(weight) -> [1]: the scale of a weight's codes, from its mean magnitude. It has no gradient."""

from dataclasses import dataclass

from dragon_ms.ops.core.spec import OperatorSpec


@dataclass(frozen=True, kw_only=True)
class LowBitScaleSpec(OperatorSpec):
    operator = "low_bit_scale"

    axes: str  # `hdn` or `hnd`
    shape: tuple[int, ...]
    bits: int
