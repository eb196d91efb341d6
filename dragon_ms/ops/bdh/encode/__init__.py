"""The two operators that make x for the others."""

from dataclasses import dataclass

import numpy as np

from dragon_ms.ops.core.reference import Array
from dragon_ms.ops.core.spec import NeuronSpec, OperatorSpec


@dataclass(frozen=True, kw_only=True)
class EncodeSpec(NeuronSpec):
    """encode(u [B, T, D], encoder [H, D, N]) -> x [H, B, T, N] = relu(u encoder - threshold).

    An implementation returns x twice, for the memory and for the gate, in its backend's format of x, which that
    backend's operators read. Its `dense(x_for_memory, u)` gives a float32 [H, B, T, N] for any other reader.
    """

    operator = "encode"

    threshold: float = 0.0

    def forward(self, u: Array, encoder: Array) -> Array:
        return np.maximum(u @ encoder[:, None] - self.threshold, 0)

    def backward(self, u: Array, encoder: Array, d_x: Array) -> tuple[Array, Array]:
        d_drive = d_x * (self.forward(u, encoder) > 0)
        return np.einsum("hbtn,hdn->btd", d_drive, encoder), np.einsum("btd,hbtn->hdn", u, d_drive)


@dataclass(frozen=True, kw_only=True)
class PackSpec(OperatorSpec):
    """pack(x [H, B, T, N]) -> (x for the memory, x for the gate), as `encode` gives them, for an x made elsewhere.

    x must not be negative, and its gradient may be left zero wherever x is zero.
    """

    operator = "pack"
    optional = True

    def forward(self, x: Array) -> Array:
        return x

    def backward(self, x: Array, d_x: Array) -> Array:
        return d_x * (x > 0)
