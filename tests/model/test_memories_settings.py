"""What the state-space memories declare, how they start, and which settings they refuse."""

import numpy as np
import pytest

from dragon_ms.config import parse_model_settings
from dragon_ms.errors import ConfigError
from dragon_ms.model.weights import initial_weight

RWKV8, MAMBA1 = "rwkv8_state_space", "mamba1_selective_scan"
MAMBA2, MAMBA3 = "mamba2_state_space_duality", "mamba3_state_space_duality"
PROJECTIONS = {"in_proj", "out_proj", "x_proj", "dt_proj_weight", "conv_weight"}


def settings_of(memory, **mamba):
    return parse_model_settings({"sequence_kernel": memory, "mamba": mamba, "vocab_size": 256})


def first_time_steps(settings, name):
    return np.logaddexp(0, initial_weight(settings, f"mamba.{name}", seed=0))


@pytest.mark.parametrize(
    ("memory", "shapes"),
    [
        (RWKV8, {"rho": (4, 256, 256), "rho_norm": (4, 256)}),
        (MAMBA1, {"rho": (1, 512, 16), "sequence_aux": (1, 512, 4)}),
        (MAMBA2, {"rho": (4, 128, 16), "sequence_aux": (1, 544, 4)}),
        (
            MAMBA3,
            {"rho": (4, 128, 16), "mamba_angle_state": (4, 4), "mamba_k_state": (4, 16), "mamba_v_state": (4, 128)},
        ),
    ],
)
def test_the_state_at_the_default_sizes(memory, shapes):
    settings = settings_of(memory)
    assert {spec.name: spec.shape(1)[1:] for spec in settings.memory.state(settings)} == shapes


@pytest.mark.parametrize("memory", [RWKV8, MAMBA1, MAMBA2, MAMBA3])
def test_only_projections_and_the_convolution_decay(memory):
    settings = settings_of(memory)
    for name, spec in settings.memory.weights(settings).items():
        assert spec.decays == (name.removeprefix("mamba.") in PROJECTIONS), name


def test_first_decays():
    decay = 1 / (1 + np.exp(-initial_weight(settings_of(RWKV8), "rwkv_time_decay", seed=0)))
    np.testing.assert_allclose(decay[[0, 0, -1, -1], [0, -1, 0, -1]], [0.995, 0.775, 0.965, 0.745], rtol=1e-6)
    np.testing.assert_allclose(np.exp(initial_weight(settings_of(MAMBA1), "mamba.a_log", 0))[7], range(1, 17), 1e-6)
    rates = np.exp(initial_weight(settings_of(MAMBA2, headdim=1, a_init_min=2, a_init_max=3), "mamba.a_log", 0))
    assert (rates.min(), rates.max()) == pytest.approx((2, 3), abs=0.02)


def test_first_time_steps():
    np.testing.assert_allclose(first_time_steps(settings_of(MAMBA1), "dt_proj_bias"), 0.01, rtol=1e-5)
    steps = first_time_steps(settings_of(MAMBA2, headdim=1), "dt_bias")
    assert np.quantile(steps, [0, 0.5, 1]) == pytest.approx([0.001, 0.01, 0.1], rel=0.25)
    assert first_time_steps(settings_of(MAMBA3, headdim=1, dt_init_floor=0.02), "dt_bias").min() == pytest.approx(0.02)


@pytest.mark.parametrize(
    ("memory", "mamba", "message"),
    [
        (MAMBA2, {"headdim": 100}, "headdim.*does not divide expand x n_embd = 512; 128 does"),
        (MAMBA3, {"ngroups": 3}, "ngroups.*does not divide the 4 heads"),
        (MAMBA3, {"d_state": 3}, "d_state.*no pair"),
        (MAMBA3, {"rope_fraction": 0.25}, "rope_fraction.*0.5 or 1"),
        (MAMBA3, {"is_mimo": True}, "is_mimo"),
        (MAMBA3, {"mimo_rank": 2}, "mimo_rank"),
        (MAMBA3, {"is_outproj_norm": True}, "is_outproj_norm"),
        (MAMBA3, {"chunk_size": 0}, "chunk_size"),
        (MAMBA1, {"dt_min": 0.2}, "dt_min.*above dt_max"),
        (MAMBA1, {"dt_scale": float("inf")}, "dt_scale"),
        (MAMBA2, {"a_init_min": 20}, "a_init_min.*above a_init_max"),
        ({"memory_system": RWKV8, "executor": "dense_score_short_context"}, {}, "executor.*only for linear_attention"),
    ],
)
def test_an_impossible_setting_is_refused_by_name(memory, mamba, message):
    with pytest.raises(ConfigError, match=message):
        settings_of(memory, **mamba)
