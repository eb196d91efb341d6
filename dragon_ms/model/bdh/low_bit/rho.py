"""Wraps a memory so that its rho is stored in few bits between calls. No gradient passes through a stored rho."""

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from dragon_ms.config.model.bdh import BDHSettings
from dragon_ms.config.model.low_bit import COMPRESSED_BITS, RHO_BLOCK
from dragon_ms.config.model.specs import StateSpec
from dragon_ms.model.state import LayerState
from dragon_ms.ops.core.axes import over
from dragon_ms.ops.core.sequence import Remainder
from dragon_ms.ops.low_bit.formats import INT8_LIMIT, SMALLEST_SCALE
from dragon_ms.ops.low_bit.plain import Codes, Fields


class HalfRho(nn.Cell):
    tensor_count = 1

    def __init__(self, spec: StateSpec) -> None:
        super().__init__()
        self.cast = over(ops.Cast(), spec.axes)

    def load(self, stored: LayerState) -> Tensor:
        return self.cast(stored[0], ms.float32)

    def store(self, rho: Tensor, before: LayerState, lengths: Tensor) -> LayerState:
        return (self.cast(rho, ms.bfloat16),)


class BlockRho(nn.Cell):
    """Bytes of codes [B, H, blocks, bytes], packed like a weight's, and their scales [B, H, blocks]."""

    tensor_count = 2

    def __init__(self, spec: StateSpec, bits: int) -> None:
        super().__init__()
        self.bits, self.sizes = bits, tuple(spec.sizes.values())
        self.places = Tensor(2.0 ** np.arange(0, 8, bits), ms.float32)
        self.fields, self.codes = Fields("bhn_", bits, 8), Codes("bhn_", "bhn_", bits)
        self.abs, self.scale = over(ops.Abs(), "bhn_"), over(ops.Mul(), "bhn_", "bhn_")
        self.measure = over(ops.ReduceMax() if bits == 8 else ops.ReduceMean(), "bhn_")
        self.divide, self.at_least = over(ops.RealDiv(), "bhn", ""), over(ops.Maximum(), "bhn", "")
        self.add, self.multiply = over(ops.Add(), "bhn_", ""), over(ops.Mul(), "bhn_", "")
        self.wrap, self.to_bytes = Remainder("bhn_", 256), over(ops.Cast(), "bhn_")
        self.to_integers = over(ops.Cast(), "bhn_")
        self.place, self.join = over(ops.Mul(), "bhn__", "_"), over(ops.ReduceSum(), "bhn__")
        self.is_idle, self.to_float = over(ops.Equal(), "b__", ""), over(ops.Cast(), "b__")
        self.keep, self.restore = over(ops.Mul(), "bhn", "b__"), over(ops.Maximum(), "bhn", "bhn")

    def load(self, stored: LayerState) -> Tensor:
        packed, scales = stored
        codes = self.fields(packed).reshape((*scales.shape, RHO_BLOCK))
        return self.scale(codes, scales.reshape((*scales.shape, 1))).reshape(packed.shape[:1] + self.sizes)

    def store(self, rho: Tensor, before: LayerState, lengths: Tensor) -> LayerState:
        blocks = rho.reshape((*before[1].shape, RHO_BLOCK))
        scales = self.measure(self.abs(blocks), 3)
        if self.bits == 8:
            scales = self.divide(scales, float(INT8_LIMIT))
        if self.bits == 2:  # each round trip shrinks a ternary scale, but a row of padding must keep its state
            idle = self.to_float(self.is_idle(lengths.reshape(-1, 1, 1), 0), ms.float32)
            scales = self.restore(scales, self.keep(before[1], idle))
        scales = self.at_least(scales, SMALLEST_SCALE)
        codes = self.codes(blocks, scales.reshape((*scales.shape, 1)))
        if self.bits == 8:
            return self.to_bytes(self.wrap(self.to_integers(codes, ms.int32)), ms.uint8), scales
        fields = self.multiply(self.add(codes, 1.0), self.bits / 2).reshape((*before[0].shape, -1))
        return self.to_bytes(self.join(self.place(fields, self.places), 4), ms.uint8), scales


class StoredRho(nn.Cell):
    def __init__(self, memory: nn.Cell, storage: HalfRho | BlockRho) -> None:
        super().__init__()
        self.memory, self.storage, self.count = memory, storage, storage.tensor_count

    def construct(
        self, x: Tensor, u: Tensor, state: LayerState | None, positions: Tensor, resets: Tensor, lengths: Tensor
    ) -> tuple[Tensor, LayerState | None]:
        if state is None:
            return self.memory(x, u, None, positions, resets, lengths)
        stored = state[: self.count]
        rho = ops.stop_gradient(self.storage.load(stored))
        a, after = self.memory(x, u, (rho, *state[self.count :]), positions, resets, lengths)
        stored = self.storage.store(ops.stop_gradient(after[0]), stored, lengths)
        return a, tuple([ops.stop_gradient(tensor) for tensor in stored]) + after[1:]


def adapt_memory(settings: BDHSettings, memory: nn.Cell, specs: tuple[StateSpec, ...]) -> nn.Cell:
    """The memory as `rho` wants it; by default, itself. `specs` are its own, with rho first."""
    rho = settings.rho
    if rho.compression != "none":
        return StoredRho(memory, BlockRho(specs[0], COMPRESSED_BITS[rho.compression]))
    return StoredRho(memory, HalfRho(specs[0])) if rho.is_lossy else memory
