"""What the Cells of the three Mamba mixers share."""

from collections.abc import Mapping, Sequence

import mindspore as ms
from mindspore import Parameter, Tensor, nn, ops

from dragon_ms.config.model.bdh import BDHSettings
from dragon_ms.model.bdh.memories.base import LayerState, Memory
from dragon_ms.model.bdh.memories.mamba_spec import Sizes
from dragon_ms.model.state import state_specs
from dragon_ms.ops.backends import Backend
from dragon_ms.ops.core.product import Product
from dragon_ms.ops.core.sequence import Columns
from dragon_ms.ops.ssm.causal_conv import CausalConvSpec
from dragon_ms.ops.ssm.gated_norm import GatedNormSpec
from dragon_ms.ops.ssm.state_space_dual import StateSpaceDualSpec

TOKENS = "b__"  # [B, T, anything]


class Projection(nn.Cell):
    """Vectors [B, T, in] times a weight [in, out], cut into parts of the given widths."""

    def __init__(self, weight: Parameter, compute_dtype: str, widths: Sequence[int] | None = None) -> None:
        super().__init__()
        self.weight, self.product = weight, Product("r_", "__", compute_dtype)
        widths = widths or weight.shape[1:]
        self.cut_weight, self.cut_result = Columns("__", widths), Columns("r_", widths)

    def construct(self, vectors: Tensor) -> tuple[Tensor, ...]:
        rows, length, width = vectors.shape
        flat = vectors.reshape(rows * length, width)
        # Cutting copies, so cut whichever is smaller: the result when decoding, the weight when training.
        if rows * length < width:
            parts = self.cut_result(self.product(flat, self.weight))
        else:
            parts = tuple([self.product(flat, part) for part in self.cut_weight(self.weight)])
        return tuple([part.reshape(rows, length, -1) for part in parts])


class Convolution(nn.Cell):
    """The causal convolution with its weights, on a window [B, 1, C, K]."""

    def __init__(self, weights: Mapping[str, Parameter], backend: Backend, widths: tuple[int, ...]) -> None:
        super().__init__()
        self.weight = weights["mamba.conv_weight"]
        self.bias = weights.get("mamba.conv_bias", ops.zeros(sum(widths), ms.float32))
        self.convolve = backend.build(CausalConvSpec(widths=widths, taps=self.weight.shape[1]))

    def construct(self, x: Tensor, resets: Tensor, lengths: Tensor, window: Tensor) -> tuple[Tensor, ...]:
        results = self.convolve(x, self.weight, self.bias, resets, lengths, window.reshape((-1, *window.shape[2:])))
        last = len(results) - 1  # the partitioner loses the shape of an output that has a negative index
        return (*results[:last], results[last].reshape(window.shape))


def dual_spec(settings: BDHSettings, groups: int) -> StateSpaceDualSpec:
    return StateSpaceDualSpec(
        heads=Sizes.of(settings).heads,
        groups=groups,
        head_width=settings.mamba.headdim,
        state_size=settings.mamba.d_state,
        chunk_size=settings.mamba.chunk_size,
        compute_dtype=settings.compute_dtype,
    )


class Mamba(Memory):
    """A whole mixer in the memory's place: it reads only u, sees the current token, and serves all heads alike."""

    shared_read = True

    def __init__(
        self,
        settings: BDHSettings,
        weights: Mapping[str, Parameter],
        backend: Backend,
        widths: Sequence[int],
        gate: GatedNormSpec,
    ) -> None:
        super().__init__(settings, weights, backend)
        self.state_shapes = tuple(spec.shape(1)[1:] for spec in state_specs(settings))
        self.project_in = Projection(weights["mamba.in_proj"], settings.compute_dtype, widths)
        self.project_out = Projection(weights["mamba.out_proj"], settings.compute_dtype)
        self.d_skip, self.gate = weights["mamba.d_skip"], backend.build(gate)
        self.norm_weight = weights.get("mamba.norm_weight", ops.ones(Sizes.of(settings).inner, ms.float32))

    def scan(
        self, parts: tuple[Tensor, ...], state: LayerState, resets: Tensor, lengths: Tensor
    ) -> tuple[Tensor, Tensor, LayerState]:
        """From the parts of the input projection: the scan's output, its gate z [B, T, I], and the next state."""
        raise NotImplementedError

    def construct(
        self, x: Tensor, u: Tensor, state: LayerState | None, positions: Tensor, resets: Tensor, lengths: Tensor
    ) -> tuple[Tensor, LayerState | None]:
        empty = tuple([ops.zeros(u.shape[:1] + shape, ms.float32) for shape in self.state_shapes])
        o, z, next_state = self.scan(self.project_in(u), empty if state is None else state, resets, lengths)
        (a,) = self.project_out(self.gate(o.reshape(z.shape), z, self.norm_weight))
        return a.reshape((1, *a.shape)), None if state is None else next_state
