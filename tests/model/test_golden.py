"""The model against Pathway's own outputs."""

from pathlib import Path

import mindspore as ms
import numpy as np
import pytest
from safetensors.numpy import load_file

from dragon_ms import runtime
from dragon_ms.config import parse_model_settings
from dragon_ms.model.bdh.model import BDH
from dragon_ms.model.loss import LanguageLoss
from dragon_ms.model.weights import initial_weight

GOLDEN = Path(__file__).parents[1] / "golden"
EXPECTED = load_file(GOLDEN / "bdh_expected.safetensors")
SHAPE = {"n_layer": 3, "n_embd": 32, "n_head": 2, "latent_total": 256, "vocab_size": 256}
PATHWAY = {**SHAPE, "dropout": 0, "rotary_embedding": "rope", "normalization": {"affine": False}}


def pathway_weights():
    weights = load_file(GOLDEN / "bdh_weights.safetensors")
    weights["embed"], weights["rope_frequencies"] = weights.pop("embed.weight"), weights.pop("attn.freqs").ravel()
    return weights


@pytest.fixture(scope="module", params=[False, True], ids=["plain", "native"])
def model(request):
    runtime.configure()
    model = BDH(parse_model_settings({**PATHWAY, "fused_kernels": request.param}))
    model.load_weights(pathway_weights())
    assert set(model.implementations().values()) == {"native" if request.param else "plain"}
    return model


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * np.abs(expected).max())


def test_logits(model):
    logits, state = model(ms.Tensor(EXPECTED["input_ids"]))
    assert_close(logits.asnumpy(), EXPECTED["logits"])
    assert state.position.asnumpy().tolist() == [80, 80]


def test_loss_and_gradients(model):
    ids = EXPECTED["input_ids"]
    weights = np.full(ids.shape, 1 / ids.size, np.float32)
    positions = np.broadcast_to(np.arange(80, dtype=np.int32), ids.shape).copy()
    inputs = [ms.Tensor(array) for array in (ids, EXPECTED["labels"], weights, positions, np.zeros_like(ids))]
    parameters = model.trainable_params()

    (loss, *_), gradients = ms.value_and_grad(LanguageLoss(model), None, parameters, has_aux=True)(*inputs, None)

    assert_close(loss.asnumpy(), EXPECTED["loss"][0])
    assert len(gradients) == 5
    for parameter, gradient in zip(parameters, gradients, strict=True):
        expected = EXPECTED["grad." + parameter.name.replace("embed", "embed.weight")]
        assert_close(gradient.asnumpy().reshape(expected.shape), expected)


def test_greedy_text(model):
    text = EXPECTED["greedy"].tolist()
    _, state = model(np.array([text[:9]]))
    stepper, ours = model.stepper(state), text[:10]
    while len(ours) < len(text):
        ours.append(int(stepper.step(np.array(ours[-1:])).argmax()))
    assert ours == text


def test_fresh_rope_frequencies_are_pathways():
    ours = initial_weight(parse_model_settings(PATHWAY), "rope_frequencies", seed=0)
    np.testing.assert_allclose(ours, pathway_weights()["rope_frequencies"], rtol=1e-6)
