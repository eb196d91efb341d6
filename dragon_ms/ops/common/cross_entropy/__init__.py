"""cross_entropy(z [B, T, D], head [D, V], labels [B, T]) -> each token's loss [B, T] in nats, for logits z head."""

from dataclasses import dataclass

from dragon_ms.ops.core.spec import OperatorSpec


@dataclass(frozen=True, kw_only=True)
class CrossEntropySpec(OperatorSpec):
    operator = "cross_entropy"
    optional = True

    vocabulary: int
