"""low_bit_gate_decode(x, a, encoder_v, decoder, gate_scale, decoder_scale, token_keys, neuron_keys).

    g = Q(relu(Q(a) Q(encoder_v) - threshold)),  y = dropout(x g),  output = the sum over heads of Q(y) Q(decoder)

It stands in for `gate_decode`, with the same results. The scales, each [1], are those of the two weights.
"""

from dataclasses import dataclass

from dragon_ms.ops.bdh.gate_decode import GateDecodeSpec
from dragon_ms.ops.low_bit.common import Formats


@dataclass(frozen=True, kw_only=True)
class LowBitGateDecodeSpec(GateDecodeSpec):
    operator = "low_bit_gate_decode"

    gate_formats: Formats
    decoder_formats: Formats
