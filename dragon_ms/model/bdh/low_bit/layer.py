"""A layer's `encode` and `gate_decode` under `quant`. They are called like the operators that they replace."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import mindspore as ms
from mindspore import Parameter, Tensor, nn, ops

from dragon_ms.config.model.low_bit import Quant
from dragon_ms.model.bdh.low_bit.formats import product_formats, quantised_weights, scale_name
from dragon_ms.ops.backends import Backend
from dragon_ms.ops.bdh.encode import EncodeSpec
from dragon_ms.ops.bdh.gate_decode import GateDecodeSpec
from dragon_ms.ops.low_bit import LowBitEncodeSpec, LowBitGateDecodeSpec, LowBitScaleSpec
from dragon_ms.ops.low_bit.formats import Formats

Weights = Mapping[str, Parameter]


class WeightScale(nn.Cell):
    """The scale of a whole weight, also for a layer that uses only some of its neurons. It is measured on each call."""

    def __init__(self, quant: Quant, weights: Weights, backend: Backend, name: str, compute_dtype: str) -> None:
        super().__init__()
        bits = quantised_weights(quant).get(name)
        self.measures = bits is not None and scale_name(name) not in weights
        if bits is not None and self.measures:
            self.weight, axes = weights[name], "hnd" if name == "decoder" else "hdn"
            spec = LowBitScaleSpec(axes=axes, shape=self.weight.shape, bits=bits, compute_dtype=compute_dtype)
            self.measure = backend.build(spec)
        else:
            self.known = weights.get(scale_name(name), ops.ones(1, ms.float32))

    def construct(self) -> Tensor:
        return self.measure(self.weight) if self.measures else self.known


class LowBitEncode(nn.Cell):
    def __init__(self, quant: Quant, weights: Weights, backend: Backend, spec: EncodeSpec) -> None:
        super().__init__()
        self.scale = WeightScale(quant, weights, backend, "encoder", spec.compute_dtype)
        self.encode = backend.build(LowBitEncodeSpec(**asdict(spec), formats=_formats(quant, weights)["encoder"]))
        if quant.saved_activations.recomputes:
            _recompute(self.encode)

    def construct(self, u: Tensor, encoder: Tensor) -> Any:
        return self.encode(u, encoder, self.scale())

    def dense(self, x: Tensor, u: Tensor) -> Tensor:
        return self.encode.dense(x, u)


class LowBitGateDecode(nn.Cell):
    def __init__(self, quant: Quant, weights: Weights, backend: Backend, spec: GateDecodeSpec) -> None:
        super().__init__()
        self.gate_scale = WeightScale(quant, weights, backend, "encoder_v", spec.compute_dtype)
        self.decoder_scale = WeightScale(quant, weights, backend, "decoder", spec.compute_dtype)
        formats = _formats(quant, weights)
        self.gate_decode = backend.build(
            LowBitGateDecodeSpec(**asdict(spec), gate_formats=formats["encoder_v"], decoder_formats=formats["decoder"])
        )

    def construct(
        self, x: Any, a: Tensor, encoder_v: Tensor, decoder: Tensor, token_keys: Tensor | None, neuron_keys: Tensor
    ) -> tuple[Tensor, Tensor]:
        scales = self.gate_scale(), self.decoder_scale()
        return self.gate_decode(x, a, encoder_v, decoder, scales[0], scales[1], token_keys, neuron_keys)


def build_operator(quant: Quant, weights: Weights, backend: Backend, spec: EncodeSpec | GateDecodeSpec) -> Any:
    """The operator itself without `quant`, so the plain model pays nothing."""
    if not quant.enable:
        return backend.build(spec)
    if isinstance(spec, EncodeSpec):
        return LowBitEncode(quant, weights, backend, spec)
    return LowBitGateDecode(quant, weights, backend, spec)


def _recompute(root: nn.Cell) -> None:
    """Has the backward pass compute the Cell's results again. `Cell.recompute` would keep its outputs."""
    for _, cell in root.cells_and_names():
        for primitive in vars(cell).values():
            if isinstance(primitive, ops.Primitive):
                primitive.recompute()


def _formats(quant: Quant, weights: Weights) -> dict[str, Formats]:
    return product_formats(quant, packed=any(scale_name(name) in weights for name in quantised_weights(quant)))
