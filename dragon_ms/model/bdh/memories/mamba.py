"""Mamba-1 and Mamba-2, and what Mamba-3 shares with them."""

from collections.abc import Mapping, Sequence

import mindspore as ms
from mindspore import Parameter, Tensor, nn, ops

from dragon_ms.config.model.bdh import BDHSettings
from dragon_ms.config.model.memories import Mamba, Mamba1, Mamba2, MambaSizes
from dragon_ms.model.state import LayerState
from dragon_ms.ops.backends import Backend
from dragon_ms.ops.core.axes import over
from dragon_ms.ops.core.product import Product
from dragon_ms.ops.core.sequence import Columns
from dragon_ms.ops.ssm.causal_conv import CausalConvSpec
from dragon_ms.ops.ssm.gated_norm import GatedNormSpec
from dragon_ms.ops.ssm.selective_scan import SelectiveScanSpec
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
        heads=MambaSizes.of(settings).heads,
        groups=groups,
        head_width=settings.mamba.headdim,
        state_size=settings.mamba.d_state,
        chunk_size=settings.mamba.chunk_size,
        compute_dtype=settings.compute_dtype,
    )


class MambaCell(nn.Cell):
    """The two projections and the gate, around a subclass's scan."""

    def __init__(
        self,
        mamba: Mamba,
        settings: BDHSettings,
        weights: Mapping[str, Parameter],
        backend: Backend,
        gate: GatedNormSpec,
    ) -> None:
        super().__init__()
        self.state_shapes = tuple(spec.shape(1)[1:] for spec in mamba.state(settings))
        self.project_in = Projection(weights["mamba.in_proj"], settings.compute_dtype, mamba.projected_widths(settings))
        self.project_out = Projection(weights["mamba.out_proj"], settings.compute_dtype)
        self.d_skip, self.gate = weights["mamba.d_skip"], backend.build(gate)
        self.norm_weight = weights.get("mamba.norm_weight", ops.ones(MambaSizes.of(settings).inner, ms.float32))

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


@Mamba1.built_by
class Mamba1Cell(MambaCell):
    def __init__(self, settings: BDHSettings, weights: Mapping[str, Parameter], backend: Backend) -> None:
        sizes = MambaSizes.of(settings)
        super().__init__(Mamba1(), settings, weights, backend, GatedNormSpec())
        self.a_log, self.dt_bias = weights["mamba.a_log"], weights["mamba.dt_proj_bias"]
        self.convolve = Convolution(weights, backend, (sizes.inner,))
        self.select = Projection(weights["mamba.x_proj"], settings.compute_dtype)
        self.cut = Columns(TOKENS, (sizes.step_rank, sizes.state, sizes.state))
        self.project_step = Projection(weights["mamba.dt_proj_weight"], settings.compute_dtype)
        self.recur = backend.build(SelectiveScanSpec(channels=sizes.inner, state_size=sizes.state))
        self.exp, self.negate = over(ops.Exp(), "__"), over(ops.Neg(), "__")

    def scan(
        self, parts: tuple[Tensor, ...], state: LayerState, resets: Tensor, lengths: Tensor
    ) -> tuple[Tensor, Tensor, LayerState]:
        inputs, z = parts
        rho, window = state
        v, window = self.convolve(inputs, resets, lengths, window)
        narrow_delta, b, c = self.cut(self.select(v)[0])
        delta, rate = self.project_step(narrow_delta)[0], self.negate(self.exp(self.a_log))
        first = rho.reshape((-1, *rate.shape))
        o, last = self.recur(v, delta, b, c, rate, self.dt_bias, self.d_skip, resets, lengths, first)
        return o, z, (last.reshape(rho.shape), window)


@Mamba2.built_by
class Mamba2Cell(MambaCell):
    def __init__(self, settings: BDHSettings, weights: Mapping[str, Parameter], backend: Backend) -> None:
        mamba, sizes = settings.mamba, MambaSizes.of(settings)
        if mamba.norm_before_gate:
            gate = GatedNormSpec(norm="before", eps=mamba.norm_eps)
        else:
            gate = GatedNormSpec(norm="after", groups=sizes.groups, eps=mamba.norm_eps)
        super().__init__(Mamba2(), settings, weights, backend, gate)
        self.heads, self.groups = sizes.heads, sizes.groups
        self.a_log, self.dt_bias = weights["mamba.a_log"], weights["mamba.dt_bias"]
        self.convolve = Convolution(weights, backend, (sizes.inner, sizes.keys, sizes.keys))
        self.recur = backend.build(dual_spec(settings, sizes.groups))
        self.exp, self.negate = over(ops.Exp(), "_"), over(ops.Neg(), "_")
        self.shift, self.scale = over(ops.Add(), TOKENS, "_"), over(ops.Mul(), TOKENS, "_")
        self.softplus = over(ops.Softplus(), TOKENS)

    def scan(
        self, parts: tuple[Tensor, ...], state: LayerState, resets: Tensor, lengths: Tensor
    ) -> tuple[Tensor, Tensor, LayerState]:
        z, inputs, delta = parts
        rho, window = state
        v, b, c, window = self.convolve(inputs, resets, lengths, window)
        step = self.softplus(self.shift(delta, self.dt_bias))
        log_decay = self.scale(step, self.negate(self.exp(self.a_log)))
        by_group, by_head = (*z.shape[:2], self.groups, -1), (*z.shape[:2], self.heads, -1)
        q, k, v = c.reshape(by_group), b.reshape(by_group), v.reshape(by_head)
        o, rho = self.recur(q, k, v, log_decay, step, step, self.d_skip, resets, lengths, rho)
        return o, z, (rho, window)
