from dragon_ms.config.model.bdh import BDHSettings
from dragon_ms.model.bdh.memories import mamba_spec as common
from dragon_ms.model.bdh.memories.mamba_spec import Sizes, constant
from dragon_ms.model.declarations import StateSpec, WeightSpec


def control_widths(settings: BDHSettings) -> tuple[int, ...]:
    """The columns of `in_proj` after z and v: b, c, the time step, the decay rate, the trapezoid and the angles."""
    sizes = Sizes.of(settings)
    return sizes.keys, sizes.keys, sizes.heads, sizes.heads, sizes.heads, settings.mamba.rope_angles


def weights(settings: BDHSettings) -> dict[str, WeightSpec]:
    sizes = Sizes.of(settings)
    inside = {
        "dt_bias": common.time_step_bias(settings, settings.mamba.dt_init_floor),
        "b_bias": constant(1, sizes.heads, sizes.state),
        "c_bias": constant(1, sizes.heads, sizes.state),
        "b_norm_weight": constant(1, sizes.state),
        "c_norm_weight": constant(1, sizes.state),
        "d_skip": constant(1, sizes.heads),
    }
    return common.mixer_weights(sizes, 2 * sizes.inner + sum(control_widths(settings)), inside)


def state(settings: BDHSettings) -> tuple[StateSpec, ...]:
    mamba, heads = settings.mamba, Sizes.of(settings).heads
    return (
        common.head_state(settings),
        common.state_tensor("mamba_angle_state", mamba_heads=heads, mamba_rope_angles=mamba.rope_angles),
        common.state_tensor("mamba_k_state", mamba_heads=heads, mamba_state=mamba.d_state),
        common.state_tensor("mamba_v_state", mamba_heads=heads, mamba_head_dim=mamba.headdim),
    )


def flops_per_token(settings: BDHSettings, seq_length: int) -> int:
    return common.mixer_flops(settings, weights(settings))
