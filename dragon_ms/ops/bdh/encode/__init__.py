"""encode(u [B, T, D], encoder [H, D, N]) -> x [H, B, T, N] = relu(u encoder - threshold).

A form returns x twice, once for the memory and once for the gate, in a representation that the same form of those
operators reads. `form.dense(x_for_memory, u)` turns it into a plain tensor for any other reader.
"""

from dataclasses import dataclass

from dragon_ms.ops.core.spec import OperatorSpec


@dataclass(frozen=True, kw_only=True)
class EncodeSpec(OperatorSpec):
    operator = "encode"

    heads: int
    width: int
    neurons: int  # of one head
    threshold: float = 0.0
