from collections.abc import Mapping

from mindspore import Parameter, Tensor, ops

from dragon_ms.config.model.bdh import BDHSettings
from dragon_ms.model.bdh.memories.base import LayerState
from dragon_ms.model.bdh.memories.mamba import TOKENS, Convolution, Mamba, dual_spec
from dragon_ms.model.bdh.memories.mamba2_spec import conv_channels
from dragon_ms.model.bdh.memories.mamba_spec import Sizes
from dragon_ms.ops.backends import Backend
from dragon_ms.ops.core.axes import over
from dragon_ms.ops.ssm.gated_norm import GatedNormSpec


class Mamba2(Mamba):
    """The channels of a head share one time step and one decay, which turns the scan into attention."""

    def __init__(self, settings: BDHSettings, weights: Mapping[str, Parameter], backend: Backend) -> None:
        mamba, sizes = settings.mamba, Sizes.of(settings)
        if mamba.norm_before_gate:
            gate = GatedNormSpec(norm="before", eps=mamba.norm_eps)
        else:
            gate = GatedNormSpec(norm="after", groups=sizes.groups, eps=mamba.norm_eps)
        super().__init__(settings, weights, backend, (sizes.inner, conv_channels(sizes), sizes.heads), gate)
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
