"""Checks of the low-bit operators at ragged sizes. They run as one chain, since x is in its backend's format."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from mindspore import Tensor, nn

from dragon_ms.ops.backends import Backend
from dragon_ms.ops.core import dropout
from dragon_ms.ops.core.reference import Array
from dragon_ms.ops.low_bit import LowBitEncodeSpec, LowBitGateDecodeSpec, LowBitScaleSpec
from dragon_ms.ops.low_bit.formats import FLOAT_BITS, Formats, weight_scale
from dragon_ms.verify.operators.check import Check, widened, worst_error

HEADS, ROWS, LENGTH, WIDTH, NEURONS = 2, 2, 66, 21, 70
INTEGER_TERNARY = Formats(2, 127, 127, integer=True)
INTEGER_INT8 = Formats(8, 127, 127, integer=True)


class Chain(nn.Cell):
    def __init__(self, backend: Backend, check: "LowBitCheck") -> None:
        super().__init__()
        self.encode, self.gate_decode = backend.build(check.encode), backend.build(check.spec)
        self.scale, self.gate_scale, self.decoder_scale = map(Tensor, check.scales)

    def construct(
        self, u: Tensor, encoder: Tensor, a: Tensor, encoder_v: Tensor, decoder: Tensor, tokens: Tensor, neurons: Tensor
    ) -> tuple[Tensor, Tensor]:
        x, x_for_gate = self.encode(u, encoder, self.scale)
        update = self.gate_decode(
            x_for_gate, a, encoder_v, decoder, self.gate_scale, self.decoder_scale, tokens, neurons
        )
        return self.encode.dense(x, u), update[0]


@dataclass(frozen=True)
class LowBitCheck(Check):
    """Its arguments are u, encoder, a, encoder_v, decoder and the two dropout keys; its outputs x and the update."""

    spec: LowBitGateDecodeSpec
    encode: LowBitEncodeSpec
    scales: tuple[Array, ...]

    def cell(self, backend: Backend) -> nn.Cell:
        return Chain(backend, self)

    def forward(self, *arguments: Array) -> Any:
        x = self.encode.forward(arguments[0], arguments[1], self.scales[0])
        return x, super().forward(x, *arguments[2:5], *self.scales[1:], *arguments[5:])

    def backward(self, *arguments: Array) -> Any:
        u, encoder, *rest, d_x, d_output = arguments
        x = self.encode.forward(u, encoder, self.scales[0])
        d_x_from_gate, *others = super().backward(x, *rest[:3], *self.scales[1:], *rest[3:], d_output)
        return *self.encode.backward(u, encoder, self.scales[0], d_x + d_x_from_gate), *others


class ScaleCheck(Check):
    def errors(self, backend: Backend) -> tuple[float, float]:
        scale = self.cell(backend)(*map(Tensor, self.arguments))
        return worst_error([scale], [self.forward(*widened(self.arguments))]), 0.0


def check(name: str, formats: tuple[Formats, ...], shared_read: bool = False, width: int = WIDTH) -> LowBitCheck:
    """`formats` are those of the three products."""
    rng = np.random.default_rng(0)
    shapes = (HEADS, width, NEURONS), (HEADS, width, NEURONS), (HEADS, NEURONS, width)
    weights = [width**-0.5 * rng.standard_normal(shape, np.float32) for shape in shapes]
    u, a = (rng.standard_normal((*heads, ROWS, LENGTH, width), np.float32) for heads in ((), (2 - shared_read,)))
    scales = tuple(
        np.ones(1, np.float32) if each.weight_bits == FLOAT_BITS else weight_scale(weight, each.weight_bits)
        for weight, each in zip(weights, formats, strict=True)
    )
    sizes: dict[str, Any] = {"heads": HEADS, "width": width, "neurons": NEURONS}
    spec = LowBitGateDecodeSpec(
        **sizes, dropout=0.25, shared_read=shared_read, gate_formats=formats[1], decoder_formats=formats[2]
    )
    keys = dropout.token_keys(0, 1, range(ROWS), LENGTH), dropout.neuron_keys(0, HEADS, NEURONS)
    encoding = LowBitEncodeSpec(**sizes, threshold=0.25, formats=formats[0])
    return LowBitCheck(name, spec, (u, weights[0], a, *weights[1:], *keys), encoding, scales)


def scale_check() -> Check:
    weight = np.random.default_rng(0).standard_normal((HEADS, NEURONS, WIDTH), np.float32)
    return ScaleCheck("ternary", LowBitScaleSpec(axes="hnd", shape=weight.shape, bits=2), (weight,))


def checks() -> list[Check]:
    bitnet = INTEGER_INT8, INTEGER_TERNARY, replace(INTEGER_TERNARY, output_levels=0)
    return [
        check("b1.58 on integers", bitnet),
        check("signs and 4-bit activations on floats", (Formats(1, 7, 7), Formats(1, 7, 7), Formats(1, 7)), True),
    ]
