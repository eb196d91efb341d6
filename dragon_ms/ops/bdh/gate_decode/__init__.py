"""gate_decode(x, a, encoder_v, decoder, token_keys, neuron_keys) -> (output [B, T, D], density [2]).

    g = relu(a encoder_v - threshold),  y = dropout(x g),  output = the sum over heads of y decoder

x is [H, B, T, N], a is [H, B, T, D] or [1, B, T, D], encoder_v is [H, D, N] and decoder is [H, N, D]. The keys are
those of `ops.core.dropout`; token_keys of None turns dropout off. `density` holds the shares of x and of y that are
non-zero. It has no gradient, and may be estimated from a sample of the tokens. x is a ReLU's output, so its gradient
may be left zero wherever x is zero.
"""

from dataclasses import dataclass

import numpy as np

from dragon_ms.ops.core.dropout import keep_mask
from dragon_ms.ops.core.reference import Array
from dragon_ms.ops.core.spec import NeuronSpec


@dataclass(frozen=True, kw_only=True)
class GateDecodeSpec(NeuronSpec):
    operator = "gate_decode"

    threshold: float = 0.0
    dropout: float = 0.0
    shared_read: bool = False  # whether all heads get the same a

    def _gate(self, a: Array, encoder_v: Array) -> Array:
        return np.maximum(a @ encoder_v[:, None] - self.threshold, 0)

    def _dropout_factor(self, token_keys: Array | None, neuron_keys: Array) -> Array | float:
        return 1.0 if token_keys is None else keep_mask(token_keys, neuron_keys, self.dropout) / (1 - self.dropout)

    def forward(
        self,
        x: Array,
        a: Array,
        encoder_v: Array,
        decoder: Array,
        token_keys: Array | None,
        neuron_keys: Array,
    ) -> Array:
        y = x * self._gate(a, encoder_v) * self._dropout_factor(token_keys, neuron_keys)
        return (y @ decoder[:, None]).sum(0)

    def backward(
        self,
        x: Array,
        a: Array,
        encoder_v: Array,
        decoder: Array,
        token_keys: Array | None,
        neuron_keys: Array,
        d_output: Array,
    ) -> tuple[Array, Array, Array, Array]:
        """The gradients of x, a, encoder_v and decoder."""
        g, factor = self._gate(a, encoder_v), self._dropout_factor(token_keys, neuron_keys)
        d_product = np.einsum("btd,hnd->hbtn", d_output, decoder) * factor
        d_drive = d_product * x * (g > 0)
        d_a = np.einsum("hbtn,hdn->hbtd", d_drive, encoder_v)
        return (
            d_product * g * (x > 0),
            d_a.sum(0, keepdims=True) if self.shared_read else d_a,
            np.einsum("hbtd,hbtn->hdn", np.broadcast_to(a, d_a.shape), d_drive),
            np.einsum("hbtn,btd->hnd", x * g * factor, d_output),
        )
