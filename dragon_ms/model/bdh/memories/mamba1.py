from collections.abc import Mapping

from mindspore import Parameter, Tensor, ops

from dragon_ms.config.model.bdh import BDHSettings
from dragon_ms.model.bdh.memories.base import LayerState
from dragon_ms.model.bdh.memories.mamba import TOKENS, Convolution, Mamba, Projection
from dragon_ms.model.bdh.memories.mamba1_spec import step_rank
from dragon_ms.model.bdh.memories.mamba_spec import Sizes
from dragon_ms.ops.backends import Backend
from dragon_ms.ops.core.axes import over
from dragon_ms.ops.core.sequence import Columns
from dragon_ms.ops.ssm.gated_norm import GatedNormSpec
from dragon_ms.ops.ssm.selective_scan import SelectiveScanSpec


class Mamba1(Mamba):
    """Each channel chooses its own time step at every token."""

    def __init__(self, settings: BDHSettings, weights: Mapping[str, Parameter], backend: Backend) -> None:
        sizes = Sizes.of(settings)
        super().__init__(settings, weights, backend, (sizes.inner, sizes.inner), GatedNormSpec())
        self.a_log, self.dt_bias = weights["mamba.a_log"], weights["mamba.dt_proj_bias"]
        self.convolve = Convolution(weights, backend, (sizes.inner,))
        self.select = Projection(weights["mamba.x_proj"], settings.compute_dtype)
        self.cut = Columns(TOKENS, (step_rank(settings), sizes.state, sizes.state))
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
