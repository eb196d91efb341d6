"""Continual backprop: what it measures, which features it replaces, and what it leaves alone."""

import numpy as np
import pytest

from dragon_ms.checkpoint import open_checkpoint
from dragon_ms.train.optim.rates import Rates
from tests.train.conftest import flags_of, records
from tests.train.tiny import batch_of, reader, snapshot, tiny_config

FEATURES, KILLED = 32, [5, 17, 30]
RULES = {
    "enabled": True,
    "maturity_steps": 4,
    "sample_interval_steps": 2,
    "replace_interval_steps": 4,
    "utility_decay": 0.5,
}
THREE_A_TIME = 3.5 / (FEATURES * 4)
RATES = Rates(0.01, 0)


def random_batch(seed):
    return batch_of(np.random.default_rng(seed).integers(259, size=(2, 17)))


@pytest.fixture(scope="module")
def meter(shared_step):
    from dragon_ms.train.methods.neuron_activity import ActivityMeter

    return ActivityMeter(tiny_config(vocab_size=259).model_settings, None)


@pytest.fixture
def method(shared_step, meter, monkeypatch):
    """`method(**keys)` gives the tiny step, and continual backprop around it."""
    from dragon_ms.train.methods import continual_backprop, neuron_activity

    monkeypatch.setattr(neuron_activity, "ActivityMeter", lambda *_: meter)

    def make(**keys):
        config = tiny_config({"training.continual_backprop": RULES | keys}, vocab_size=259)
        step = shared_step(config)
        return step, continual_backprop.ContinualBackprop(config, step, None, None)

    return make


def advance(step, extension, number, rates=RATES):
    """The step's tensors between the update and any replacement, and the figures."""
    result = step(extension.before_update(number, random_batch(number)), number, rates)
    return snapshot(step), extension.after_update(result, rates)


def activity(weights, ids):
    """y [H, B, T, N] of the one layer, in NumPy."""

    def norm(z):
        centred = z - z.mean(-1, keepdims=True)
        return centred / np.sqrt(centred.var(-1, keepdims=True) + 1e-5) * weights["norm.gamma"] + weights["norm.beta"]

    u = norm(weights["embed"][ids].astype(np.float64))
    x = np.maximum(np.einsum("btd,hdn->hbtn", u, weights["encoder"]), 0)
    turns = np.exp(2j * np.pi * np.arange(ids.shape[1])[:, None] * weights["rope_frequencies"][::2])
    rotated = (x[..., ::2] + 1j * x[..., 1::2]) * turns
    scores = np.tril(np.einsum("hbtn,hbsn->hbts", rotated, rotated.conj()).real, -1)
    return x * np.maximum(np.einsum("hbtd,hdn->hbtn", norm(scores @ u), weights["encoder_v"]), 0)


def test_utility_follows_the_measured_activity(method):
    step, extension = method(sample_interval_steps=1)
    weights, deviations, centre = snapshot(step), [], 0
    for number in (1, 2):
        y = activity(weights, random_batch(number)["input_ids"]).reshape(-1, FEATURES)
        deviations.append(abs(y - centre).mean(0))
        centre = y.mean(0)
        advance(step, extension, number, Rates(0, 0))

    incoming = abs(weights["encoder"]).sum((0, 1)) + abs(weights["encoder_v"]).sum((0, 1))
    expected = (deviations[0] + 2 * deviations[1]) / 3 * abs(weights["decoder"]).sum((0, 2)) / incoming
    np.testing.assert_allclose(extension.utility(), expected, rtol=1e-3)


def test_killed_neurons_are_revived_and_all_else_is_left_alone(method, meter):
    step, extension = method(replacement_rate=THREE_A_TIME)
    tensors = snapshot(step)
    tensors["encoder"][..., KILLED] = 0
    step.restore(reader(tensors), step.counters())

    for number in (1, 2, 3, 4):
        before, figures = advance(step, extension, number)
    after = snapshot(step)

    assert figures == {"replaced_features": 3} and extension.state["budget"] == pytest.approx(0.5)
    assert np.flatnonzero(extension.state["age"] == 0).tolist() == KILLED
    assert not before["encoder"][..., KILLED].any() and after["encoder"][..., KILLED].all()
    for name, array in after.items():
        axis = {"encoder": 2, "encoder_v": 2, "decoder": 1}.get(name.rpartition(".")[2])
        if axis is None:
            np.testing.assert_equal(array, before[name])
            continue
        np.testing.assert_equal(np.delete(array, KILLED, axis), np.delete(before[name], KILLED, axis))
        assert array.take(KILLED, axis).any() == (name in ("encoder", "encoder_v"))

    for number in (5, 6, 7):
        revived, _ = advance(step, extension, number)
    assert (activity(revived, random_batch(0)["input_ids"])[..., KILLED].max((0, 1, 2)) > 0).all()
    assert abs(revived["decoder"][:, KILLED]).max((0, 2)).min() > 0.01


def test_young_features_are_safe_and_the_rate_follows_the_learning_rate(method):
    keys = {
        "replacement_rate": 1 / 16,
        "maturity_steps": 8,
        "lr_coupling": "target_group_ratio",
        "lr_coupling_power": 2,
    }
    step, extension = method(**keys)
    rates = Rates(5e-4, 0, {"shared_lowrank_encoder": 2})  # half of the default rate, and a mean factor of 1.5

    counts = [advance(step, extension, number, rates)[1].get("replaced_features") for number in range(1, 13)]

    assert counts[3::4] == [0, int(32 / 4 * 0.75**2), int(28 / 4 * 0.75**2 + 0.5)]


def test_it_resumes(assert_resumes, method, job):
    assert_resumes((3, 6), *flags_of(training={"continual_backprop": {**RULES, "replacement_rate": THREE_A_TIME}}))

    assert [records(job / "broken")[step]["replaced_features"] for step in (4, 8)] == [3, 4]
    assert open_checkpoint(job / "broken").read("continual_backprop.updates").item() == 10
