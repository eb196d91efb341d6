"""Gated BDH, beyond what every variant must pass in test_variants.py."""

import numpy as np
import pytest

from benchmarks import recall
from dragon_ms.config import parse_model_settings
from dragon_ms.errors import ConfigError
from dragon_ms.model.bdh.native_stepper import NativeStepper
from tests.model import cases, reference
from tests.model.cases import TINY, connector, gated, lively_model, on, some_tokens
from tests.tiers import rare

pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered in exp")  # the reference's sigmoid
OPEN, SHUT = 200, -200


@pytest.mark.parametrize(
    "keys",
    [
        {**gated("forget_gate", "layer_gains"), "rotary_embedding": "alibi", "fused_kernels": False},
        {**gated("write_gate", "convolution", conv_taps=2), "rotary_embedding": "pope"},
        {**gated("convolution", "merge_predictions"), "sequence_kernel": "rwkv8_state_space"},
        {**gated(), **cases.VARIANTS["clocked"], **cases.VARIANTS["late_fanout"], "rollout_fast_steps": 2},
        rare({"gating": on(), **cases.VARIANTS["mhc_static"], **cases.VARIANTS["summary"]}),
    ],
    ids=["alibi", "pope", "rwkv8", "windows", "views"],
)
def test_parts_combine_with_the_other_settings(keys, eager):
    model, weights = lively_model(keys)
    cases.check_pieces(model, some_tokens(2, 11), [(1, 1), (2, 0), (8, 10)])
    cases.check_training_pass(model, weights, gradients="alibi" in keys.values())


@pytest.mark.parametrize("fused", [True, False], ids=["native", "plain"])
@pytest.mark.parametrize(("forget", "write"), [(OPEN, OPEN), (SHUT, OPEN), (OPEN, SHUT), rare(SHUT, SHUT)])
def test_gates_fully_open_and_fully_shut(forget, write, fused, eager):
    model, weights = lively_model({**gated("forget_gate", "write_gate"), "fused_kernels": fused})
    weights["gating.gate_bias"] = np.float32([forget, write] * 2)
    model.load_weights(weights)
    ids = some_tokens(2, 11)

    cases.check_causality(model, ids)
    cases.check_pieces(model, ids, [(1, 1), (2, 0), (8, 10)])
    cases.check_training_pass(model, weights)
    stepper = model.stepper(model.initial_state(2))
    assert isinstance(stepper, NativeStepper) == fused
    cases.assert_close(np.stack(list(map(stepper.step, ids.T)), 1), reference.run(model.settings, weights, ids)[0])


def test_with_open_gates_a_fresh_model_is_the_plain_one(eager):
    (plain, weights), (model, _) = lively_model({}), lively_model({"gating": on(merge_predictions=False)})
    fresh = cases.initial_weights(model.settings, 0)
    model.load_weights(fresh | weights | {"gating.gate_bias": np.full(4, OPEN, np.float32)})
    cases.assert_close(model(some_tokens(2, 9))[0], plain(some_tokens(2, 9))[0].asnumpy())


def test_an_unset_rotary_embedding_means_rope():
    def embedding(**keys):
        settings = parse_model_settings(TINY | keys)
        assert parse_model_settings(settings.to_mapping()).differences(settings) == {}
        return settings.rotary_embedding

    assert embedding() == embedding(gating={"convolution": False}) == "alibi"
    assert (embedding(gating=on()), embedding(gating=on(), rotary_embedding="alibi")) == ("rope", "alibi")
    assert "rotary_embedding" not in parse_model_settings({"gating": on()}).to_mapping(stated_only=True)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"gating": on(), "sequence_kernel": "rwkv8_state_space"}, "forget_gate exists only for linear_attention"),
        ({"gating": on(), "y_neuron_recurrence": on()}, "gating cannot be combined with y_neuron_recurrence"),
        ({**gated(), **connector("attention_residual")}, "merge_predictions cannot be combined with attention_res"),
        ({**gated(), "n_layer": 1}, "gating.merge_predictions needs at least two layers"),
        ({"gating": on(horizons=[1, 8])}, "horizons.* greater than 1"),
    ],
)
def test_what_cannot_work_is_refused(keys, message):
    with pytest.raises(ConfigError, match=message):
        parse_model_settings(TINY | keys)


@pytest.mark.parametrize(
    ("keys", "horizon", "forgets"),
    [
        ({}, "a write fades to 1/e in 1.0 to 1.4 tokens, by head", True),
        ({"rotary_embedding": "rope"}, "the memory never fades", False),
        ({"alibi_slopes": [0, 0.5]}, "in 2.0 tokens, and in some heads never", False),
        (gated(horizons=[1e5, 1e5]), "in 99,999 tokens", False),
        (gated("write_gate"), "the memory never fades", False),
        (gated(horizons=[8, 500]), "before training a write fades to 1/e in 7.5 to 499 tokens, by head", True),
        ({"sequence_kernel": "rwkv8_state_space"}, "the memory learns what to keep", True),
    ],
)
def test_a_model_says_how_far_back_it_sees(keys, horizon, forgets):
    settings = parse_model_settings(TINY | keys)
    assert (settings.horizon().endswith(horizon), settings.forgets_within(256)) == (True, forgets)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "least", "most"), [("Gated", 0.9, 1), rare("`alibi`, the default", 0, 0.25)])
def test_a_key_from_two_windows_back_is_recalled(name, least, most, tmp_path):
    assert least <= recall.recalled(recall.MODELS[name], tmp_path / "recall") / recall.TRIALS <= most
