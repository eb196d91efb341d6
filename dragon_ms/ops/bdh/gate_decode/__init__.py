"""gate_decode(x, a, encoder_v, decoder, token_keys, neuron_keys) -> (output [B, T, D], density [2]).

    g = relu(a encoder_v - threshold),  y = dropout(x g),  output = the sum over heads of y decoder

x is [H, B, T, N], a is [H, B, T, D] or [1, B, T, D], encoder_v is [H, D, N] and decoder is [H, N, D]. The keys are
those of `ops.dropout`; token_keys of None turns dropout off. `density` holds the shares of x and of y that are
non-zero. It has no gradient, and a form may estimate it from a sample of the tokens. x is a ReLU's output, so a form
may leave its gradient zero wherever x is zero.
"""

from dataclasses import dataclass

from dragon_ms.ops.core.spec import OperatorSpec


@dataclass(frozen=True, kw_only=True)
class GateDecodeSpec(OperatorSpec):
    operator = "gate_decode"

    heads: int
    width: int
    neurons: int  # of one head
    threshold: float = 0.0
    dropout: float = 0.0
    shared_read: bool = False  # whether all heads get the same a
