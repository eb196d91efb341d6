"""A memory from outside the package: examples/gated_delta_rule.py."""

import subprocess
import sys

import numpy as np
import pytest

import dragon_ms
from dragon_ms.checkpoint import open_model
from dragon_ms.checkpoint.merge import merge_models
from dragon_ms.config import parse_config, parse_model_settings
from dragon_ms.errors import CheckpointError, ConfigError
from dragon_ms.model.weights import initial_weights, weight_specs
from tests.parallel.jobs import MODEL, ROOT, job, train
from tests.parallel.test_loss_curves import curve_of
from tests.tiers import rare

EXAMPLES = str(ROOT / "examples")
MEMORY = {"memory_system": "GatedDeltaRule", "first_decay": 0.8}
SHAPE = {"n_layer": 2, "n_embd": 8, "n_head": 2, "latent_total": 32, "vocab_size": 16}


def settings_of(memory):
    return parse_config({"register_path": EXAMPLES, "model": {"model_config": SHAPE | {"sequence_kernel": memory}}})


def trained(folder, words="", steps=4, **keys):
    own = {"register_path": EXAMPLES, MODEL + "sequence_kernel": MEMORY, "runner_config.max_steps": steps}
    constant = {"lr_schedule": {"type": "ConstantWarmUpLR", "learning_rate": 1e-2, "warmup_steps": 0}}
    return train(job(words, output_dir=str(folder / "run"), **own, **constant, **keys))


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("alone"))


def test_its_arguments_are_checked_keys():
    settings = settings_of({"type": "GatedDeltaRule", "first_decay": 0.8}).model_settings
    np.testing.assert_allclose(initial_weights(settings, 0)["delta.alpha_bias"], np.log([4, 4]))
    assert parse_model_settings(settings.to_mapping()) == settings
    assert settings.differences(settings_of("GatedDeltaRule").model_settings) == {
        "sequence_kernel.first_decay": (0.8, 0.95)
    }
    with pytest.raises(ConfigError, match="first_decay must be less than 1"):
        settings_of(MEMORY | {"first_decay": 2})
    with pytest.raises(ConfigError, match="did you mean first_decay"):
        settings_of(MEMORY | {"first_decoy": 0.5})


def test_a_weight_may_not_take_the_name_of_the_models_own():
    @dragon_ms.register
    class Usurper(dragon_ms.Memory):
        def weights(self, settings):
            return {"decoder": dragon_ms.WeightSpec((1,), "_", lambda _: 0)}

        def state(self, settings):
            return (dragon_ms.StateSpec("rho", {}, "b"),)

        def flops_per_token(self, settings):
            return 0

    with pytest.raises(ConfigError, match="Usurper declares the weight decoder"):
        weight_specs(parse_model_settings(SHAPE | {"sequence_kernel": "Usurper"}))


def token_by_token(weights, x, u, rho, resets, lengths):
    def gate(logits):
        return 1 / (1 + np.exp(-logits[:, None, None]))

    a, rho = np.zeros((*x.shape[:3], u.shape[2])), rho.astype(np.float64)
    for row, length in enumerate(lengths):
        for t in range(length):
            k = (x[:, row, t] / np.sqrt((x[:, row, t] ** 2).sum(1, keepdims=True) + 1e-6))[:, None]
            rho[row] *= gate(u[row, t] @ weights["delta.alpha"] + weights["delta.alpha_bias"]) * (1 - resets[row, t])
            read = k @ rho[row]
            rho[row] += gate(u[row, t] @ weights["delta.beta"]) * k.swapaxes(1, 2) @ (u[row, t] - read)
            a[:, row, t] = read[:, 0]
    return a, rho


@pytest.mark.parametrize("length", [1, 21])
def test_it_follows_its_recurrence(length, eager):
    from mindspore import Tensor

    settings, rng = settings_of(MEMORY).model_settings, np.random.default_rng(0)
    weights = {name: rng.normal(0.3, 0.5, spec.shape) for name, spec in settings.memory.weights(settings).items()}
    x, u = rng.normal(size=(2, 3, length, 16)).clip(0), rng.normal(size=(3, length, 8))
    rho, lengths = rng.normal(size=(3, 2, 16, 8)), np.array([length, length // 2, length])
    resets = np.zeros((3, length), np.int32)
    resets[:2, 7::9] = 1

    def floats(array):
        return Tensor(array.astype(np.float32))

    cell = settings.memory.cell(settings, {name: floats(value) for name, value in weights.items()}, None)
    flags, real = (None, Tensor(resets), Tensor(lengths.astype(np.int32))), np.arange(length) < lengths[:, None]
    a, (after,) = cell(floats(x), floats(u), (floats(rho),), *flags)
    from_empty, no_state = cell(floats(x), floats(u), None, *flags)

    expected, expected_after = token_by_token(weights, x, u, rho, resets, lengths)
    np.testing.assert_allclose(a.asnumpy()[:, real], expected[:, real], atol=1e-4)
    np.testing.assert_allclose(after.asnumpy(), expected_after, atol=1e-4)
    expected, _ = token_by_token(weights, x, u, 0 * rho, resets, lengths)
    np.testing.assert_allclose(from_empty.asnumpy()[:, real], expected[:, real], atol=1e-4)
    assert no_state is None


@pytest.mark.slow
def test_it_trains_and_resumes(alone, tmp_path):
    trained(tmp_path, steps=2)
    resumed, whole = open_model(trained(tmp_path, resume_training=True)), open_model(alone)
    first = initial_weights(whole.settings, 0)
    for name in whole.tensors:
        np.testing.assert_array_equal(resumed.read(name), whole.read(name))
        assert (whole.read(name) != first[name]).any()


@pytest.mark.slow
def test_it_generates_as_one_call_would(alone):
    model = dragon_ms.load(alone, register_path=EXAMPLES)
    ids = np.arange(12).reshape(2, 6)
    stepper = model.stepper(model.initial_state(2))
    steps = np.stack([stepper.step(column) for column in ids.T], 1)
    np.testing.assert_allclose(steps, model(ids)[0].asnumpy(), atol=1e-4)
    assert dragon_ms.generate(alone, "1 2", register_path=EXAMPLES, max_tokens=3)


@pytest.mark.slow
def test_loading_needs_the_folder_and_merging_needs_the_memorys_word(alone, tmp_path):
    command = [sys.executable, "-m", "dragon_ms", "convert", alone, tmp_path / "export"]
    refused = subprocess.run(command, capture_output=True, text=True, check=False)
    assert refused.returncode
    assert "GatedDeltaRule" in refused.stderr
    assert "register_path" in refused.stderr
    with pytest.raises(CheckpointError, match="does not say how its read grows"):
        merge_models([open_model(alone)] * 2, tmp_path / "merged")


@pytest.mark.slow
@pytest.mark.parametrize("layout", [rare("data"), "pipeline"])
def test_a_layout_gives_the_curve_of_one_process(layout, alone, tmp_path):
    np.testing.assert_allclose(curve_of(trained(tmp_path, layout)), curve_of(alone), rtol=1e-4)
