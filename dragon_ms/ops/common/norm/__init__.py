"""norm(z [..., D], gamma [D], beta [D]) = standardised z, times gamma, plus beta."""

from dataclasses import dataclass

from dragon_ms.ops.core.spec import OperatorSpec


@dataclass(frozen=True, kw_only=True)
class NormSpec(OperatorSpec):
    operator = "norm"
    optional = True

    axes: str  # of z
    centred: bool  # layer norm subtracts the mean; RMS norm does not
    eps: float
