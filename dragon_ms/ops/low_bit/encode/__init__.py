"""low_bit_encode(u, encoder, scale) -> x = Q(relu(Q(u) Q(encoder) - threshold)).

It stands in for `encode`, and gives x in the representation of the same form of that. `scale` [1] is the encoder's.
"""

from dataclasses import dataclass

from dragon_ms.ops.bdh.encode import EncodeSpec
from dragon_ms.ops.low_bit.common import Formats


@dataclass(frozen=True, kw_only=True)
class LowBitEncodeSpec(EncodeSpec):
    operator = "low_bit_encode"

    formats: Formats
