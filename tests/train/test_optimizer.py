"""Muon against a float64 reference, clipping by value, and the modules' rate factors."""

import json

import numpy as np
import pytest

from dragon_ms.config.training.optimization import MuonSettings
from dragon_ms.model.weights import weight_specs
from dragon_ms.train.optim.rates import Rates
from tests.train.conftest import flags_of
from tests.train.tiny import batch_of, reader, snapshot, tiny_config

CLIP, MOMENTUM = 0.02, 0.9
MUON = {
    "optimizer": {
        "type": "Muon",
        "momentum": MOMENTUM,
        "weight_decay": 0.1,
        "weight_decay_final": 0,
        "grad_clip_value": CLIP,
    },
    "runner_config": {"batch_size": 1, "gradient_accumulation_steps": 2, "max_steps": 10},
}
TARGETS = ("encoder", "encoder_v", "decoder", "lm_head")


def random_batch(seed):
    return batch_of(np.random.default_rng(seed).integers(259, size=(2, 17)))


def orthogonalised(matrix, steps=5):
    """Newton-Schulz steps act on each singular value alone, which gives a route that shares no code with ours."""
    left, values, right = np.linalg.svd(matrix.astype(np.float64), full_matrices=False)
    values /= np.linalg.norm(values)
    for _ in range(steps):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return 0.2 * np.sqrt(max(matrix.shape)) * (left * values) @ right


def expected_update(name, direction):
    if name.startswith("encoder"):
        return np.stack([orthogonalised(head) for head in direction])
    return orthogonalised(direction.reshape(-1, direction.shape[-1])).reshape(direction.shape)


@pytest.fixture
def adamw(shared_step):
    return shared_step(tiny_config(vocab_size=259))


@pytest.fixture
def muon(shared_step):
    return shared_step(tiny_config(MUON, vocab_size=259))


def test_muon_and_clipping_by_value_follow_the_reference(muon, adamw):
    blank, counters, momenta = snapshot(adamw), adamw.counters(), dict.fromkeys(TARGETS, 0)
    for number in (1, 2, 3):
        before = snapshot(muon)
        adamw.restore(reader(blank | {name: before[name] for name in adamw.model.weights()}), counters)
        adamw(random_batch(number), number, 0.0)
        gradients = {name[7:]: 10 * value for name, value in snapshot(adamw).items() if name.startswith("adam_m.")}
        assert abs(gradients["lm_head"]).max() > CLIP

        muon(random_batch(number), number, Rates(0.01, 0.5))

        after = snapshot(muon)
        for name in TARGETS:
            gradient = gradients[name].clip(-CLIP, CLIP)
            momenta[name] = MOMENTUM * momenta[name] + gradient
            update = (before[name] * (1 - 0.01 * 0.5) - after[name]) / 0.01
            np.testing.assert_allclose(update, expected_update(name, gradient + MOMENTUM * momenta[name]), atol=2e-4)
        first_moment = 0.9 * before["adam_m.embed"] + 0.1 * gradients["embed"].clip(-CLIP, CLIP)
        np.testing.assert_allclose(after["adam_m.embed"], first_moment, atol=1e-7)
    assert {name for name in blank if name not in after} == {f"adam_v.{name}" for name in TARGETS}


def test_muon_on_tensors_and_with_joined_heads(shared_step):
    """A device computes on Tensors, where the CPU takes NumPy views."""
    from mindspore import Tensor

    from dragon_ms.train.optim.muon import matrix_shape, muon_update

    settings = MuonSettings(split_decoder_heads=False, ns_steps=2)
    shape = matrix_shape(settings, weight_specs(tiny_config(vocab_size=8, n_head=4).model_settings)["encoder"])
    direction = np.random.default_rng(0).normal(size=shape).astype(np.float32)

    assert shape == (1, 64, 16)
    np.testing.assert_allclose(
        muon_update(settings, Tensor(direction)).asnumpy()[0], orthogonalised(direction[0], 2), atol=1e-5
    )
    assert not muon_update(settings, 0 * direction).any()


def test_a_skipped_step_leaves_muon_alone(muon):
    muon(random_batch(0), 1, 0.01)
    before, spoilt = snapshot(muon), random_batch(1)
    spoilt["loss_mask"][0, 0] = np.inf

    assert muon(spoilt, 2, 0.01).skipped
    np.testing.assert_equal(snapshot(muon), before)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_modules_factor_changes_its_update_by_that_factor(request, optimizer):
    step = request.getfixturevalue(optimizer)
    before, counters, updates = snapshot(step), step.counters(), []
    for factors in ({}, {"shared_lowrank_encoder": 0.25, "embedding": 3}, {}):
        step.restore(reader(before), counters)
        step(random_batch(0), 1, Rates(0.01, 0.1, factors))
        updates.append({name: snapshot(step)[name] - before[name] for name in step.model.weights()})

    plain, scaled, plain_again = updates
    np.testing.assert_equal(plain_again, plain)
    for name, factor in {"encoder": 0.25, "encoder_v": 0.25, "embed": 3, "decoder": 1, "norm.gamma": 1}.items():
        assert abs(plain[name]).max() > 1e-3
        np.testing.assert_allclose(scaled[name], factor * plain[name], atol=1e-6)


def test_muon_with_a_ramp_and_moving_factors_resumes(assert_resumes, train, job):
    scales = [{"target": "output_head", "scale": 0.5, "schedule": {"final_scale": 2}}]
    assert_resumes((3, 7), *flags_of(**MUON, training={"module_lr_scales": scales}))

    spec = json.loads((job / "broken/config.json").read_text())["optimizer_spec"]
    assert (spec["name"], spec["weight_decay_final"]) == ("muon_hybrid_exp", 0)
    assert "what Muon updates was" in train("broken", "--resume_training", "--max_steps", 11, status=2).err


def test_names_that_the_model_lacks_are_refused(train):
    scales = flags_of(training={"module_lr_scales": [{"target": "mamba", "scale": 2}]})
    assert "Its modules are embedding" in train("run", *scales, status=2).err
    muon = flags_of(optimizer={"type": "Muon", "muon": {"target_modules": ["decoder", "encodr"]}})
    assert "names encodr, but this model's matrices are embed, encoder" in train("run", *muon, status=2).err
