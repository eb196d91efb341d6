"""What is known of an operator without MindSpore."""

from dataclasses import dataclass
from typing import ClassVar


@dataclass(frozen=True, kw_only=True)
class OperatorSpec:
    """What is fixed about an operator when the model is built. Each operator's package adds its own fields."""

    operator: ClassVar[str]  # its name in logs and manifests
    optional: ClassVar[bool] = False  # `fused_kernels: true` accepts the plain form of a minor operator

    compute_dtype: str = "float32"
