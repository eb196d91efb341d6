from mindspore import Tensor, ops

from dragon_ms.ops.bdh.gate_decode.plain import Density, KeyedDropout
from dragon_ms.ops.core.axes import over
from dragon_ms.ops.core.implementation import Implementation
from dragon_ms.ops.low_bit.common.plain import LowBitDecoding, LowBitFiring
from dragon_ms.ops.low_bit.gate_decode import LowBitGateDecodeSpec


class PlainLowBitGateDecode(Implementation):
    def __init__(self, spec: LowBitGateDecodeSpec) -> None:
        super().__init__(spec)
        self.drops, dtype = spec.dropout > 0, spec.compute_dtype
        self.fire = LowBitFiring(spec.gate_formats, spec.heads, spec.width, spec.shared_read, spec.threshold, dtype)
        self.gate, self.dropout = over(ops.Mul(), "hbtn", "hbtn"), KeyedDropout(spec.dropout)
        self.decode, self.density = LowBitDecoding(spec.decoder_formats, spec.width, dtype), Density()

    def construct(
        self,
        x: Tensor,
        a: Tensor,
        encoder_v: Tensor,
        decoder: Tensor,
        gate_scale: Tensor,
        decoder_scale: Tensor,
        token_keys: Tensor | None,
        neuron_keys: Tensor,
    ) -> tuple[Tensor, Tensor]:
        y = self.gate(x, self.fire(a, encoder_v, gate_scale))
        if self.drops and token_keys is not None:
            y = self.dropout(y, token_keys, neuron_keys)
        density = ops.stop_gradient(ops.concat((self.density(x), self.density(y))))
        return self.decode(y, decoder, decoder_scale), density
