from collections.abc import Callable

import mindspore as ms
from mindspore import Tensor, nn, ops

from dragon_ms.ops.bdh.encode.plain import Firing
from dragon_ms.ops.bdh.gate_decode import GateDecodeSpec
from dragon_ms.ops.core.axes import over
from dragon_ms.ops.core.dropout import MODULUS, drop_below
from dragon_ms.ops.core.implementation import Implementation
from dragon_ms.ops.core.product import Product
from dragon_ms.ops.core.sequence import Remainder, ToFloat32

DENSITY_SAMPLE_TOKENS = 16  # a row; counting all of them would add four passes over the largest tensors


Probe = Callable[[Tensor, Tensor], Tensor]
"""Is shown x and y before dropout, each [H, B, T, N], and returns y. Inside a graph it must be a Cell."""


class Gate(nn.Cell):
    """y = x g."""

    def __init__(self) -> None:
        super().__init__()
        self.multiply = over(ops.Mul(), "hbtn", "hbtn")
        self.probe: Probe | None = None

    def construct(self, x: Tensor, g: Tensor) -> Tensor:
        y = self.multiply(x, g)
        return y if self.probe is None else self.probe(x, y)


def probe_neurons(root: nn.Cell, probe: Probe | None) -> None:
    """Sets the probe of every layer under `root`."""
    gates = [cell for _, cell in root.cells_and_names() if isinstance(cell, Gate)]
    if not gates:
        raise ValueError("Fused operators never write y to memory, so a probe needs `fused_kernels: false`.")
    for gate in gates:
        gate.probe = probe


class KeyedDropout(nn.Cell):
    """The rule of `ops.core.dropout`, applied to [H, B, T, N] with these logical axes."""

    def __init__(self, rate: float, axes: str = "hbtn") -> None:
        super().__init__()
        tokens, neurons = f"_{axes[1:3]}_", f"{axes[0]}__{axes[3]}"
        self.limit, self.scale = drop_below(rate), 1 / (1 - rate)
        self.token_high, self.token_low = over(ops.FloorDiv(), tokens, ""), Remainder(tokens, MODULUS)
        self.neuron_high, self.neuron_low = over(ops.FloorDiv(), neurons, ""), Remainder(neurons, MODULUS)
        self.pair = over(ops.Mul(), tokens, neurons)
        self.add = over(ops.Add(), axes, axes)
        self.wrap = Remainder(axes, MODULUS)
        self.survives = over(ops.GreaterEqual(), axes, "")
        self.to_float = over(ops.Cast(), axes)
        self.mask, self.rescale = over(ops.Mul(), axes, axes), over(ops.Mul(), axes, "")

    def construct(self, y: Tensor, token_keys: Tensor, neuron_keys: Tensor) -> Tensor:
        heads, rows, length, neurons = y.shape
        tokens, cells = token_keys.reshape(1, rows, length, 1), neuron_keys.reshape(heads, 1, 1, neurons)
        low = self.pair(self.token_low(tokens), self.neuron_low(cells))
        high = self.pair(self.token_high(tokens, MODULUS), self.neuron_high(cells, MODULUS))
        keep = self.survives(self.wrap(self.add(low, high)), self.limit)
        return self.rescale(self.mask(y, self.to_float(keep, ms.float32)), self.scale)


class Density(nn.Cell):
    """The non-zero share of a non-negative [H, B, T, N], from evenly spaced tokens: [1]."""

    def __init__(self) -> None:
        super().__init__()
        self.sample = over(ops.StridedSlice(), "hb_n")
        self.positive = over(ops.Greater(), "hb_n", "")
        self.to_float = over(ops.Cast(), "hb_n")
        self.count = over(ops.ReduceSum(), "hb_n")

    def construct(self, activity: Tensor) -> Tensor:
        stride = max(activity.shape[2] // DENSITY_SAMPLE_TOKENS, 1)
        sample = self.sample(ops.stop_gradient(activity), (0, 0, stride // 2, 0), activity.shape, (1, 1, stride, 1))
        return self.count(self.to_float(self.positive(sample, 0), ms.float32)).reshape(1) / sample.size


class PlainGateDecode(Implementation):
    implements = GateDecodeSpec

    def __init__(self, spec: GateDecodeSpec) -> None:
        super().__init__(spec)
        self.drops = spec.dropout > 0
        self.fire = Firing(spec.heads, spec.shared_read, spec.threshold, spec.compute_dtype)
        self.widen, self.gate = ToFloat32(), Gate()
        self.dropout = KeyedDropout(spec.dropout)
        self.decode = Product("hrn", "hnd", spec.compute_dtype)
        self.sum_heads = over(ops.ReduceSum(), "hrd")
        self.density = Density()

    def construct(
        self, x: Tensor, a: Tensor, encoder_v: Tensor, decoder: Tensor, token_keys: Tensor | None, neuron_keys: Tensor
    ) -> tuple[Tensor, Tensor]:
        x = self.widen(x)
        heads, rows, length, neurons = x.shape
        y = self.gate(x, self.fire(a, encoder_v))
        if self.drops and token_keys is not None:
            y = self.dropout(y, token_keys, neuron_keys)
        density = ops.stop_gradient(ops.concat((self.density(x), self.density(y))))
        output = self.sum_heads(self.decode(y.reshape(heads, rows * length, neurons), decoder), 0)
        return output.reshape(rows, length, -1), density
