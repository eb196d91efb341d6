"""adamw(weight, mean, square, gradient, scalars [8]) updates the weight and its two moments in place.

`scalars` holds the rate, beta1, beta2, eps, the weight decay, 1 - beta1**t, 1 - beta2**t, and a factor for the
gradient. A factor of 0 skips the update, whatever the gradient holds. The result is only for `ops.depend`.
"""

from dataclasses import dataclass

from dragon_ms.ops.core.spec import OperatorSpec


@dataclass(frozen=True, kw_only=True)
class AdamwSpec(OperatorSpec):
    operator = "adamw"
    optional = True
