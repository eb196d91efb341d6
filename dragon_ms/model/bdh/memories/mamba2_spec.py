import numpy as np

from dragon_ms.config.model.bdh import BDHSettings
from dragon_ms.model.bdh.memories import mamba_spec as common
from dragon_ms.model.bdh.memories.mamba_spec import Sizes, constant
from dragon_ms.model.declarations import StateSpec, WeightSpec

SMALLEST_FIRST_STEP = 1e-4


def conv_channels(sizes: Sizes) -> int:
    return sizes.inner + 2 * sizes.keys


def weights(settings: BDHSettings) -> dict[str, WeightSpec]:
    sizes, rates = Sizes.of(settings), (settings.mamba.a_init_min, settings.mamba.a_init_max)
    inside = common.conv_weights(settings, conv_channels(sizes)) | {
        "dt_bias": common.time_step_bias(settings, SMALLEST_FIRST_STEP),
        "a_log": WeightSpec((sizes.heads,), "_", lambda rng: np.log(rng.uniform(*rates, sizes.heads)), decays=False),
        "d_skip": constant(1, sizes.heads),
        "norm_weight": constant(1, sizes.inner),
    }
    return common.mixer_weights(sizes, sizes.inner + conv_channels(sizes) + sizes.heads, inside)


def state(settings: BDHSettings) -> tuple[StateSpec, ...]:
    channels, taps = conv_channels(Sizes.of(settings)), settings.mamba.d_conv
    window = common.state_tensor("sequence_aux", streams=1, mamba_conv_channels=channels, mamba_conv=taps)
    return common.head_state(settings), window


def flops_per_token(settings: BDHSettings, seq_length: int) -> int:
    return common.mixer_flops(settings, weights(settings))
