from collections.abc import Mapping

from mindspore import Parameter, Tensor, nn, ops

from dragon_ms.config.model.bdh import BDHSettings
from dragon_ms.config.model.memories import Rwkv8
from dragon_ms.model.bdh.row_ops import FirstNeurons
from dragon_ms.model.state import LayerState
from dragon_ms.ops.backends import Backend
from dragon_ms.ops.core.axes import over
from dragon_ms.ops.ssm.normalized_attention import NormalizedAttentionSpec


@Rwkv8.built_by
class Rwkv8Cell(nn.Cell):
    def __init__(self, settings: BDHSettings, weights: Mapping[str, Parameter], backend: Backend) -> None:
        super().__init__()
        self.time_decay = weights["rwkv_time_decay"]
        self.own_neurons = FirstNeurons("hn", settings.latent_per_head)
        self.attend = backend.build(
            NormalizedAttentionSpec(
                heads=settings.n_head,
                width=settings.n_embd,
                neurons=settings.latent_per_head,
                compute_dtype=settings.compute_dtype,
            )
        )
        self.negate, self.softplus = over(ops.Neg(), "hn"), over(ops.Softplus(), "hn")

    def construct(
        self, x: Tensor, u: Tensor, state: LayerState | None, positions: Tensor, resets: Tensor, lengths: Tensor
    ) -> tuple[Tensor, LayerState | None]:
        logits = self.own_neurons(self.time_decay)
        log_decay = self.negate(self.softplus(self.negate(logits)))  # log sigmoid, which cannot reach -inf
        rho, nu = (None, None) if state is None else state
        a, rho, nu = self.attend(x, u, log_decay, resets, lengths, rho, nu)
        return a, None if state is None else (rho, nu)
