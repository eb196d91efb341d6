import math

import numpy as np

from dragon_ms.config.model.bdh import BDHSettings
from dragon_ms.model.bdh.memories import mamba_spec as common
from dragon_ms.model.bdh.memories.mamba_spec import Sizes, constant, normal
from dragon_ms.model.declarations import StateSpec, WeightSpec


def step_rank(settings: BDHSettings) -> int:
    return settings.mamba.dt_rank or math.ceil(settings.n_embd / 16)


def weights(settings: BDHSettings) -> dict[str, WeightSpec]:
    mamba, sizes, rank = settings.mamba, Sizes.of(settings), step_rank(settings)
    inside = common.conv_weights(settings, sizes.inner) | {
        "x_proj": normal(sizes.inner, rank + 2 * sizes.state, sizes.inner**-0.5),
        "dt_proj_weight": normal(rank, sizes.inner, mamba.dt_scale * rank**-0.5),
        "dt_proj_bias": constant(common.inverse_softplus(math.sqrt(mamba.dt_min * mamba.dt_max)), sizes.inner),
        "a_log": constant(np.log(np.arange(sizes.state) + 1), sizes.inner, sizes.state),
        "d_skip": constant(1, sizes.inner),
    }
    return common.mixer_weights(sizes, 2 * sizes.inner, inside)


def state(settings: BDHSettings) -> tuple[StateSpec, ...]:
    sizes = Sizes.of(settings)
    return (
        common.state_tensor("rho", streams=1, mamba_inner=sizes.inner, mamba_state=sizes.state),
        common.state_tensor("sequence_aux", streams=1, mamba_inner=sizes.inner, mamba_conv=settings.mamba.d_conv),
    )


def flops_per_token(settings: BDHSettings, seq_length: int) -> int:
    return common.mixer_flops(settings, weights(settings))
