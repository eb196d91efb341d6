"""sum_of_squares(values) -> [1], for the norm of a gradient. It has no gradient of its own."""

from dataclasses import dataclass

from dragon_ms.ops.core.spec import OperatorSpec


@dataclass(frozen=True, kw_only=True)
class SumOfSquaresSpec(OperatorSpec):
    operator = "sum_of_squares"
    optional = True
