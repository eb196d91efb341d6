"""The statistics of the first weights."""

import math

import numpy as np
import pytest

from dragon_ms.config import parse_model_settings
from dragon_ms.config.model.draws import firing_thresholds
from dragon_ms.model.weights import initial_weight, initial_weights

D, H, M, V, L = 64, 4, 4096, 3000, 4
N = M // H
MATRICES = ("embed", "encoder", "encoder_v", "decoder", "lm_head")
CRITICAL = [0.02, 0.02 / 2, 0.02 / 2, (M + D) ** -0.5 / 2, (D + V) ** -0.5]


def settings_of(table, **keys):
    shape = {"n_layer": L, "n_embd": D, "n_head": H, "latent_total": M, "vocab_size": V}
    return parse_model_settings({**shape, "initialization": table, **keys})


def factor_of(part, name):
    """What one part of the table multiplies a weight by; the base draw comes first, so it stays the same."""
    return initial_weight(settings_of(part), name, 0) / initial_weight(settings_of({}), name, 0)


@pytest.mark.parametrize(
    ("table", "keys", "stds"),
    [
        ({"kind": "simple_normal", "simple_normal_std": 0.05}, {}, [0.05] * 5),
        ({"kind": "near_critical"}, {}, CRITICAL),
        ({"kind": "headwise_semi_orthogonal"}, {}, CRITICAL),
        ({"kind": "he_glorot"}, {}, np.sqrt([1 / D, 2 / D, 2 / D, 2 / (M + D), 2 / (D + V)])),
        ({"residual_scaling": {"kind": "disabled", "gain": 3}}, {}, np.multiply(CRITICAL, [1, 6, 6, 6, 1])),
        (
            {"kind": "simple_normal", "residual_scaling": {"kind": "depth_scaled", "gain": 2}},
            {"rollout_fast_steps": 16},
            [0.02, 0.005, 0.005, 0.005, 0.02],
        ),
    ],
)
def test_each_kind_has_its_standard_deviations(table, keys, stds):
    weights = initial_weights(settings_of(table, **keys), 0)
    np.testing.assert_allclose([weights[name].std() for name in MATRICES], stds, rtol=0.01)
    assert max(abs(weights[name].mean()) / weights[name].std() for name in MATRICES) < 0.01


def test_weights_follow_from_the_seed_and_their_name_alone():
    table = {"kind": "headwise_semi_orthogonal", "neuron_gains": {"kind": "heavy_tailed_log_normal"}}
    weights = initial_weights(settings_of(table), 5)
    other_model = settings_of(table, sequence_kernel="rwkv8_state_space", pp_interleave_num=2)
    np.testing.assert_array_equal(weights["decoder"], initial_weight(other_model, "decoder", 5))
    for other in (weights["encoder_v"], initial_weight(settings_of(table), "encoder", 6)):
        assert abs(np.corrcoef(weights["encoder"].ravel(), other.ravel())[0, 1]) < 0.01


def test_semi_orthogonal_weights_are_tiles_of_orthogonal_matrices():
    weights = initial_weights(settings_of({"kind": "headwise_semi_orthogonal"}), 0)
    encoder, decoder = weights["encoder"].transpose(0, 2, 1).reshape(-1, D, D), weights["decoder"].reshape(-1, D, D)
    for tiles, std in ((encoder, CRITICAL[1]), (decoder, CRITICAL[3])):
        grams = tiles @ tiles.transpose(0, 2, 1) / (std**2 * D)
        np.testing.assert_allclose(grams, np.broadcast_to(np.eye(D), grams.shape), atol=1e-5)
        assert len({tile.tobytes() for tile in tiles}) == len(tiles)


def test_neuron_gains_are_capped_log_normal_with_unit_rms():
    part = {"neuron_gains": {"kind": "heavy_tailed_log_normal"}}
    factors = [factor_of(part, name) for name in ("encoder", "encoder_v")] + [factor_of(part, "decoder").swapaxes(1, 2)]
    for factor in factors:
        gains = factor[:, 0].ravel()
        np.testing.assert_allclose(factor, np.broadcast_to(factor[:, :1], factor.shape), rtol=1e-5)
        assert np.mean(gains**2) == pytest.approx(1, rel=1e-5)
        assert np.diff(np.log(np.quantile(gains, [0.1587, 0.8413])))[0] / 2 == pytest.approx(0.75, rel=0.05)
        assert gains.max() / np.median(gains) == pytest.approx(4, rel=0.05)
    assert np.abs(np.corrcoef([factor[:, 0].ravel() for factor in factors]) - np.eye(3)).max() < 0.05


def test_the_topology_prior():
    def mask(neurons):
        bridges = math.floor(neurons * 0.05 + 0.5)
        values = [
            [1 if n >= neurons - bridges else 1.5 if n * 4 // neurons == d * 4 // D else 0.5 for d in range(D)]
            for n in range(neurons)
        ]
        return values / np.sqrt(np.mean(np.square(values)))

    part = {"topology_prior": {"kind": "modular_bridges"}}
    np.testing.assert_allclose(factor_of(part, "encoder"), np.broadcast_to(mask(N).T, (H, D, N)), rtol=1e-5)
    np.testing.assert_allclose(factor_of(part, "decoder").reshape(M, D), mask(M), rtol=1e-5)
    assert (factor_of(part, "embed") == 1).all()


def test_the_thresholds_of_the_worked_example():
    table = {"kind": "simple_normal", "residual_scaling": {"kind": "depth_scaled"}}
    settings = parse_model_settings({"initialization": table | {"firing_targets": {"kind": "gaussian_estimate"}}})
    assert firing_thresholds(settings) == pytest.approx((0.1354, 0.2149), abs=5e-5)


@pytest.mark.parametrize("kind", ["simple_normal", "near_critical", "he_glorot", "headwise_semi_orthogonal"])
def test_firing_targets_give_about_their_rates(kind, eager):
    import mindspore as ms

    from dragon_ms.model import build_model
    from dragon_ms.model.loss import LanguageLoss

    settings = settings_of({"kind": kind, "firing_targets": {"kind": "gaussian_estimate"}}, n_layer=2)
    ids = np.random.default_rng(0).integers(0, V, (1, 64), np.int32)
    columns = ids, ids, np.ones(ids.shape, np.float32), np.arange(64, dtype=np.int32)[None], 0 * ids
    x, y = LanguageLoss(build_model(settings))(*map(ms.Tensor, columns), None)[1].asnumpy()
    assert (x, y / x) == pytest.approx((0.15, 0.05), rel=0.1)


def test_the_norm_starts_as_its_bare_function():
    weights = initial_weights(settings_of({}, normalization={"kind": "derf", "shift_init": 0.25}), 0)
    found = [np.unique(weights[f"norm.{name}"]).item() for name in ("gamma", "beta", "alpha", "shift")]
    assert found == pytest.approx([1, 0, math.sqrt(math.pi) / 2, 0.25])


def test_hyper_connections_start_on_one_stream():
    def weights(**keys):
        mhc = {"enabled": True, "num_streams": 2, "last_layers": 1, **keys}
        return initial_weights(settings_of({}, residual_connector="mhc", mhc=mhc), 0)

    static, dynamic = weights(num_views=3), weights(coefficient_policy="dynamic_positive")
    assert static["mhc.h_res_logits"].ravel().tolist() == dynamic["mhc.carry_bias"].tolist() == [0, -8, -8, 0]
    assert static["mhc.h_pre_logits"].tolist() == static["mhc.h_post_logits"].tolist() == [[-8, 2]] * 3  # layer 3 mod 2
    assert dynamic["mhc.carry_weight"].shape == (2 * D, 4)
    assert not any(dynamic[f"mhc.{name}"].any() for name in ("alpha_weight", "beta_bias", "carry_weight"))
    assert 1 / (1 + np.exp(-dynamic["mhc.beta_dynamic_gate"])) == pytest.approx(0.01, rel=1e-5)
    expected = [[0.000125, -0.000125, 0.000125], [-0.000125, 0.000125, -0.000125]]
    np.testing.assert_allclose(dynamic["mhc.stream_bootstrap_bias"][:, [0, 6, 7]], expected, rtol=1e-6)


def test_attention_residuals_start_as_identities_behind_a_shut_gate():
    name = "block_attention_residual"
    weights = initial_weights(settings_of({}, residual_connector=name, **{name: {"enabled": True}}), 0)
    for matrix in ("key", "value", "out", "summary"):
        np.testing.assert_array_equal(weights[f"{name}.{matrix}_proj"], np.eye(D))
    assert (weights[f"{name}.query"].tolist(), weights[f"{name}.mix_gate"].tolist()) == ([[0] * 16] * 4, [0])
