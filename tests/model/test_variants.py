"""Every variant, and random combinations of them, against the float64 reference and the two invariants."""

import mindspore as ms
import numpy as np
import pytest

from dragon_ms.model.bdh.block import Block
from dragon_ms.model.bdh.model import BDH
from dragon_ms.model.bdh.variants.copies import ROWS, TOKENS, Copies
from dragon_ms.ops.core.dropout import keep_mask, neuron_keys, token_keys
from tests.model import cases
from tests.model.cases import VARIANTS, connector, lively_model, on, some_tokens
from tests.tiers import sweep

each_variant = pytest.mark.parametrize("name", VARIANTS)
PIECES = [(1, 1), (2, 0), (5, 3), (3, 7)]
MAMBA = {"headdim": 8, "d_state": 4}


def random_combination(seed, memories=("linear_attention", "rwkv8_state_space")):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def feature(**keys):
        return {"last_layers": pick(None, 1, 2), **keys}

    recurrence = {"y_neuron_recurrence": on(**feature(chunk_tokens=pick(2, 4), carry_in_scale=0.5))}
    clocked = {"clocked_slow_memory": on(chunk_tokens=pick(1, 2, 3), last_layers=pick(1, 2))}
    gates = {"surprise_gate_threshold": pick(0, 0.4), "write_trigger_token_ids": pick(None, [1], [1, 0])}
    summary = {"summary_memory": on(**feature(chunk_tokens=pick(2, 5), **gates))}
    streams = feature(num_streams=2, mhc_tau=4.0, mhc_iters=2)
    blocks = feature(intra_block_history_window=1, block_history_window=pick(None, 1), layers_per_block=pick(1, 2))
    connectors = [
        connector("mhc", **streams, num_views=2),
        connector("attention_residual", **feature(history_window=pick(None, 1, 2))),
        connector("block_attention_residual", **blocks, summary_mode=pick("mean_pool", "learned_projection")),
        connector("mhc", **streams, coefficient_policy="dynamic_positive"),
    ]
    return {
        "n_layer": 3,
        "sequence_kernel": pick(*memories),
        "mamba": MAMBA,
        "rotary_embedding": pick("rope", "pope", "alibi"),
        # With a flatter slope, a dozen squashing norms would leave no trace of the token.
        "normalization": {"kind": pick("layer_norm", "rms_norm", "dynamic_tanh", "derf"), "alpha_init": 1.5},
        "fused_kernels": pick("auto", "auto", False),
        "rollout_fast_steps": pick(1, 2),
        "latent_fanout_schedule": pick(None, {"type": "geometric", "min_latent_total": 16}),
        **[clocked | summary, recurrence, summary, clocked, recurrence][seed % 5],
        **connectors[seed % 4],
    }


@each_variant
def test_reference_causality_and_splits(name, eager):
    model, weights = lively_model(VARIANTS[name])
    ids = some_tokens(2, 11)
    cases.check_against_reference(model, weights, ids)
    cases.check_causality(model, ids)
    cases.check_pieces(model, ids, PIECES)


@each_variant
def test_loss_state_and_gradients_over_packed_documents(name, eager):
    cases.check_training_pass(*lively_model(VARIANTS[name]))


@pytest.mark.slow
def test_the_recurrences_loop_in_a_compiled_graph():
    cases.check_training_pass(*lively_model(VARIANTS["y_windows"]))


@pytest.mark.parametrize("seed", sweep(range(5), 0, 1, 2))
def test_random_combinations(seed, eager):
    model, weights = lively_model(random_combination(seed))
    ids = some_tokens(2, 11)
    cases.check_causality(model, ids)
    cases.check_pieces(model, ids, PIECES[1:] + PIECES[:1])
    cases.check_training_pass(model, weights, carried=seed % 2 == 0, gradients=False)


@pytest.mark.parametrize("seed", range(2))
def test_random_combinations_with_mamba(seed, eager):
    memories = ("mamba1_selective_scan", "mamba2_state_space_duality", "mamba3_state_space_duality")
    model, _ = lively_model(random_combination(seed, memories))
    cases.check_causality(model, some_tokens(2, 11))
    cases.check_pieces(model, some_tokens(2, 11), [(4, 1), (7, 10)])


@pytest.mark.parametrize(
    "keys",
    [
        VARIANTS["y_windows"],
        connector("mhc", num_streams=2, mhc_tau=4.0, mhc_iters=1, dropout=0.3),
        connector("attention_residual", dropout=0.3),
    ],
    ids=["y_recurrence", "mhc", "attention_residual"],
)
def test_dropout(keys, eager):
    model, weights = lively_model({**keys, "dropout": 0.2})
    cases.check_training_pass(model, weights, token_keys(1, 2, range(3), 11), gradients=False)


@pytest.mark.parametrize(("axis", "count"), [(TOKENS, 16), (ROWS, 3)])
def test_fast_steps_and_views_draw_independent_dropout_masks(axis, count, eager):
    keys = Copies(count, axis).keys(ms.Tensor(token_keys(0, 0, [0], 256))).asnumpy()
    by_copy = keys.reshape(256, count).T if axis == TOKENS else keys
    dropped = ~keep_mask(by_copy, neuron_keys(0, 1, 1024), 0.25).reshape(count, -1)
    together = dropped.astype(np.float32) @ dropped.T / dropped.shape[1]
    np.testing.assert_allclose(together, np.where(np.eye(count), 0.25, 0.25**2), atol=0.006)


def test_the_gates_and_the_trigger_matter_in_these_cases(eager):
    """Otherwise the comparisons above would pass with a gate that is always open, or always shut."""
    ids, base = some_tokens(2, 11), {"summary_memory": on(chunk_tokens=3, last_layers=1)}
    always, never = (lively_model(keys)[0](ids)[0].asnumpy() for keys in (base, {}))
    for name in ("surprise", "trigger"):
        logits = lively_model(VARIANTS[name])[0](ids)[0].asnumpy()
        assert min(np.abs(logits - always).max(), np.abs(logits - never).max()) > 1e-2


def test_a_stepper_continues_a_variant(eager):
    model, _ = lively_model(VARIANTS["summary"])
    ids = some_tokens(2, 9)
    stepper = model.stepper(model(ids[:, :6])[1])
    cases.assert_close(np.stack([stepper.step(ids[:, t]) for t in range(6, 9)], 1), model(ids)[0].asnumpy()[:, 6:])


def test_tables_that_ask_for_nothing_leave_the_plain_layers(eager):
    model = BDH(cases.settings_of({"summary_memory": {"chunk_tokens": 2}, **connector("mhc")}))
    assert model.settings.variants == {}
    assert [(type(layer), layer.is_narrow) for layer in model.blocks] == [(Block, False)] * 2
    assert model.weights().keys() == BDH(cases.settings_of({})).weights().keys()
