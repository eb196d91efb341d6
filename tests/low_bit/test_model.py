"""The quantised model against a token-by-token reference, from master weights and from packed ones."""

import numpy as np
import pytest

from dragon_ms.errors import DragonError
from dragon_ms.model.bdh.low_bit.formats import PackedWeight, quantised_weights
from dragon_ms.model.bdh.packed_model import PackedBDH, PackedStepper
from dragon_ms.native import instruction_sets
from tests.low_bit.quantised_reference import example
from tests.low_bit.setups import SETUPS, on_integers, quant
from tests.model.cases import (
    VARIANTS,
    assert_close,
    check_causality,
    check_pieces,
    lively_model,
    lively_weights,
    settings_of,
    some_tokens,
)

IDS = some_tokens(2, 9)
PIECES = [(1, 1), (3, 0), (5, 8)]


def packed_model(settings, weights):
    packed = {name: PackedWeight.of(weights[name], bits) for name, bits in quantised_weights(settings.quant).items()}
    return PackedBDH(settings, {name: weights[name] for name in weights if name not in packed}, packed)


def assert_steps_match(model, ids, expected):
    position, layers = model(ids[:, :3])[1]
    with pytest.raises(DragonError, match="layers, but the model has"):
        model.stepper((position, layers * 2))
    stepper = model.stepper((position, layers))
    assert_close(np.stack([stepper.step(column) for column in ids[:, 3:].T], 1), expected[:, 3:])
    return stepper


@pytest.mark.parametrize("fused", [True, False], ids=["native", "plain"])
@pytest.mark.parametrize("name", SETUPS)
def test_each_setup_against_the_reference(name, fused, request):
    model, weights = lively_model(SETUPS[name] | {"fused_kernels": "auto" if fused else False})
    request.getfixturevalue("eager")
    assert model.implementations()["low_bit_encode"] == ("native" if fused else "plain")
    ids, expected = example(model.settings, weights)
    logits = model(ids)[0].asnumpy()
    assert_close(logits, expected)

    packed = packed_model(model.settings, weights)
    assert packed.runtime == ("packed_native_inference" if fused else "packed_reference")
    if not fused:
        return assert_close(packed(ids)[0], expected)
    np.testing.assert_array_equal(packed(ids)[0].asnumpy(), logits)
    check_causality(model, ids)
    check_pieces(model, ids, PIECES)
    assert isinstance(assert_steps_match(packed, ids, expected), PackedStepper) == (name not in ("fan-out", "rwkv8"))


@pytest.mark.parametrize("instruction_set", instruction_sets())
@pytest.mark.parametrize("protocol", ["bitnet_b158", "bitnet_b1"])
def test_decoding_at_a_width_of_several_vectors(protocol, instruction_set, monkeypatch, eager):
    monkeypatch.setenv("DRAGON_ISA", instruction_set)
    settings = settings_of(quant(protocol) | {"n_layer": 1, "n_embd": 300, "latent_total": 300})
    weights = lively_weights(settings)
    weights["encoder"] = PackedWeight.of(weights["encoder"], 8).master()  # no code on a border
    assert_steps_match(packed_model(settings, weights), *example(settings, weights, 1, 5))


@pytest.mark.parametrize("variant", ["fast_steps", "clocked", "summary", "mhc_static", "attention_residual"])
def test_with_other_variants(variant, request):
    model, weights = lively_model(on_integers() | VARIANTS[variant])
    request.getfixturevalue("eager")
    ids, expected = example(model.settings, weights)
    assert_close(packed_model(model.settings, weights)(ids)[0], expected)
    check_causality(model, ids)
    check_pieces(model, ids, PIECES)


def test_with_a_memory_whose_read_all_heads_share(request):
    keys = on_integers() | {"sequence_kernel": "mamba1_selective_scan", "n_layer": 1}
    native, plain = (lively_model(keys | {"fused_kernels": fused})[0] for fused in ("auto", False))
    request.getfixturevalue("eager")
    assert_close(native(IDS)[0], plain(IDS)[0].asnumpy())
    check_causality(native, IDS)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_in_half_precision(dtype, request):
    model, weights = lively_model(quant() | {"compute_dtype": dtype, "n_layer": 1})
    request.getfixturevalue("eager")
    ids, expected = example(model.settings, weights)
    assert np.abs(model(ids)[0].asnumpy() - expected).mean() < 0.02 * np.abs(expected).mean()


def test_a_packed_model_holds_no_float_matrix_and_takes_its_own_weights_back(eager):
    settings = settings_of(quant(decoder_x_mode="ternary158") | {"n_embd": 16})
    model = packed_model(settings, lively_weights(settings))
    sizes = {name: model.weights()[name].nbytes for name in ("encoder", "encoder_v", "decoder")}
    assert set(sizes.values()) == {16 * settings.latent_total // 4}
    before = model(IDS)[0].asnumpy()
    model.load_weights(model.export_weights())
    assert_close(model(IDS)[0], before)
