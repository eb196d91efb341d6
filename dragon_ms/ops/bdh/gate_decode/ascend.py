from typing import Any

import mindspore as ms
from mindspore import Tensor, nn, ops

from dragon_ms.ops.backends.ascend.backend import Kernels, Shape, TritonImplementation, fused, like
from dragon_ms.ops.bdh.encode.plain import Firing
from dragon_ms.ops.bdh.gate_decode import GateDecodeSpec
from dragon_ms.ops.bdh.gate_decode.plain import DENSITY_SAMPLE_TOKENS, Density
from dragon_ms.ops.core.axes import over
from dragon_ms.ops.core.implementation import JoinParts, no_gradients, parts_held

OUTPUT_AXES = "gpbtd"


class SampledDensity(nn.Cell):
    """As the plain one estimates it. The kernels keep no g, so it is made again for the few tokens of the sample."""

    def __init__(self, spec: GateDecodeSpec, read_axes: str) -> None:
        super().__init__()
        self.sample_x, self.sample_a = over(ops.StridedSlice(), "hbtn"), over(ops.StridedSlice(), read_axes)
        self.widen, self.gate = over(ops.Cast(), "hbtn"), over(ops.Mul(), "hbtn", "hbtn")
        self.fire, self.density = Firing(spec.heads, spec.shared_read, spec.threshold, spec.compute_dtype), Density()

    def construct(self, x: Tensor, a: Tensor, encoder_v: Tensor) -> Tensor:
        stride = max(x.shape[2] // DENSITY_SAMPLE_TOKENS, 1)
        start, steps = (0, 0, stride // 2, 0), (1, 1, stride, 1)
        x = self.widen(self.sample_x(x, start, x.shape, steps), ms.float32)
        y = self.gate(x, self.fire(self.sample_a(a, start, a.shape, steps), encoder_v))
        return ops.concat((self.density(x), self.density(y)))


class TritonGateDecode(TritonImplementation):
    implements = GateDecodeSpec

    def __init__(self, spec: GateDecodeSpec) -> None:
        super().__init__(spec)
        self.drops = spec.dropout > 0
        self.survivors = Tensor([1, 1 - spec.dropout], ms.float32)  # the others count y after dropout
        inputs = ("hbtn", "_btd" if spec.shared_read else "hbtd", "hdn", "hnd")
        self.forward_kernels, self.backward_kernels = (
            Kernels(spec, "forward", "cccc--"),
            Kernels(spec, "backward", "cccc--f"),
        )
        self.gate_decode = fused(self.launch, self.gradient, self.shapes, self.one_float, inputs, [OUTPUT_AXES])
        self.forward_dropping, self.backward_dropping = (
            Kernels(spec, "forward", "ccccii"),
            Kernels(spec, "backward", "cccciif"),
        )
        self.gate_drop_decode = fused(
            self.launch_dropping,
            self.gradient_dropping,
            self.shapes,
            self.one_float,
            (*inputs, "bt", "hn"),
            [OUTPUT_AXES],
        )
        self.join, self.density = JoinParts(OUTPUT_AXES), SampledDensity(spec, inputs[1])

    def shapes(self, x: Shape, a: Shape, *_: Shape) -> Shape:
        head_parts = parts_held(x[0], self.spec.heads, self.head_parts)
        return [head_parts, parts_held(x[3], self.spec.neurons, self.neuron_parts), *a[1:]]

    def launch(self, x: Tensor, a: Tensor, encoder_v: Tensor, decoder: Tensor) -> Tensor:
        return self.forward_kernels(x, a, encoder_v, decoder)[0]

    def gradient(self, x: Tensor, a: Tensor, encoder_v: Tensor, decoder: Tensor, out: Tensor, d_out: Tensor) -> Any:
        inputs = (x, a, encoder_v, decoder)
        return like(self.backward_kernels(*inputs, d_out), inputs)

    def launch_dropping(
        self, x: Tensor, a: Tensor, encoder_v: Tensor, decoder: Tensor, token_keys: Tensor, neuron_keys: Tensor
    ) -> Tensor:
        return self.forward_dropping(x, a, encoder_v, decoder, token_keys, neuron_keys)[0]

    def gradient_dropping(
        self,
        x: Tensor,
        a: Tensor,
        encoder_v: Tensor,
        decoder: Tensor,
        token_keys: Tensor,
        neuron_keys: Tensor,
        out: Tensor,
        d_out: Tensor,
    ) -> Any:
        inputs, keys = (x, a, encoder_v, decoder), (token_keys, neuron_keys)
        return like(self.backward_dropping(*inputs, *keys, d_out), inputs) + no_gradients(*keys)

    def construct(
        self, x: Tensor, a: Tensor, encoder_v: Tensor, decoder: Tensor, token_keys: Tensor | None, neuron_keys: Tensor
    ) -> tuple[Tensor, Tensor]:
        if self.declines_call(x.shape[1], x.shape[2], True):
            return self.plain(x, a, encoder_v, decoder, token_keys, neuron_keys)
        density = ops.stop_gradient(self.density(x, a, encoder_v))
        if self.drops and token_keys is not None:
            parts = self.gate_drop_decode(x, a, encoder_v, decoder, token_keys, neuron_keys)
            return self.join(parts), density * self.survivors
        return self.join(self.gate_decode(x, a, encoder_v, decoder)), density
