"""GDPO: the worked cases of its objective, its gradient, and runs that raise a reward."""

import json
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from dragon_ms.checkpoint import open_checkpoint
from dragon_ms.config.training.methods import GdpoSettings, HardGate
from dragon_ms.errors import DataError
from dragon_ms.train.methods.gdpo.objective import advantages, bounded, clipped_loss, gated
from dragon_ms.train.methods.gdpo.rewards import Reward
from tests.train.conftest import flags_of, records

REWARDS = """
def hits(prompt, continuation, wanted):
    return continuation.split().count(wanted) / 4

def variety(prompt, continuation):
    return len(set(continuation.split()))

calls = []

def tires(prompt, continuation):
    calls.append(prompt)
    return 1 / (40 - len(calls))

def says_nothing(prompt, continuation):
    pass
"""
WANTED = {"1 2": "5", "3": "6"}
GDPO = {
    "enabled": True,
    "prompts": "prompts.jsonl",
    "hard_reward": "rewards:hits",
    "easy_reward": "rewards:variety",
    "easy_weight": 0.1,
    "group_size": 8,
    "max_new_tokens": 4,
}
JOB = {
    "runner_config.batch_size": 16,
    "tokenizer": {"type": "pretokenized", "vocab_size": 8, "eos_id": 7},
    "train_dataset": None,
    "lr_schedule": {"type": "constant", "learning_rate": 0.01},
}


def write_task(folder):
    (folder / "rewards.py").write_text(REWARDS)
    lines = [json.dumps({"prompt": prompt, "wanted": wanted}) for prompt, wanted in WANTED.items()]
    (folder / "prompts.jsonl").write_text("\r\n".join(lines), "utf-16")


@pytest.fixture
def gdpo(job, monkeypatch):
    """`gdpo(**keys)` gives the job's flags."""
    write_task(job)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield lambda **keys: flags_of(**JOB, training={"gdpo": GDPO | keys})
    sys.modules.pop("rewards", None)


def test_the_worked_cases():
    hard, easy = np.array([[0.1, 0.9], [0.5, 0.8]]), np.array([[1.0, 2], [3, 4]])
    assert gated(HardGate(type="fixed", threshold=0.8), hard, easy).tolist() == [[0, 2], [0, 4]]
    assert gated(HardGate(type="off"), hard, easy).tolist() == easy.tolist()
    ones = np.ones((1, 4))
    assert gated(HardGate(quantile=0.25), np.array([[0, 2, 4, 6]]), ones).tolist() == [[0, 1, 1, 1]]
    wild = bounded(np.array([[0, 1, 1e300, -1e300]]))
    assert np.quantile(wild, 0.5) == 0.5 and gated(HardGate(), wild, ones).tolist() == [[0, 1, 1, 0]]
    assert np.isfinite(advantages(GdpoSettings(), wild, wild)).all()
    assert not advantages(GdpoSettings(), 0 * hard, 0 * easy).any()
    assert clipped_loss(GdpoSettings(), np.ones(1), np.array([0.3]))[0] == pytest.approx(-1.2)


def test_advantages_follow_a_loop_over_the_groups():
    hard, easy = np.random.default_rng(0).normal(size=(2, 3, 5))

    def standard(values):
        mean = sum(values) / len(values)
        return [
            (value - mean) / (sum((each - mean) ** 2 for each in values) / len(values) + 1e-6) ** 0.5
            for value in values
        ]

    mixed = []
    for hard_row, easy_row in zip(hard, easy, strict=True):
        kept = [value if gate >= sorted(hard_row)[2] else 0 for gate, value in zip(hard_row, easy_row, strict=True)]
        mixed += [2 * first + 0.5 * second for first, second in zip(standard(hard_row), standard(kept), strict=True)]
    ours = advantages(GdpoSettings(hard_weight=2, easy_weight=0.5, advantage_clip=1.2), hard, easy)
    np.testing.assert_allclose(ours.ravel(), np.clip(standard(mixed), -1.2, 1.2))


def test_the_slopes_are_the_losss_own():
    settings, advantage = GdpoSettings(policy_weight=3), np.array([1, 1, 1, -2, -2, -2, -1.0])
    log_ratio = np.array([-0.5, 0.1, 0.5, -0.5, 0.1, 0.5, 21])
    _, slopes = clipped_loss(settings, advantage, log_ratio)

    for index in range(7):
        own = advantage * (np.arange(7) == index)
        up, down = (clipped_loss(settings, own, log_ratio + nudge)[0] for nudge in (1e-6, -1e-6))
        assert slopes[index] == pytest.approx((down - up) / 2e-6, abs=1e-6)  # cross-entropy is -log-probability
    assert (slopes == 0).tolist() == [False, False, True, True, False, False, True]


def test_the_reward_rises(train, gdpo, job):
    out = train("run", *gdpo(), "--max_steps", 60, "--callbacks.0.save_checkpoint_steps", 60).out

    rewards = [record["hard_reward"] for record in records(job / "run").values()]
    assert np.mean(rewards[:3]) < 0.25 and np.mean(rewards[-5:]) > 0.8  # one answer to both prompts would give 0.5
    assert "GDPO: 2 prompts of prompts.jsonl, 60 epochs" in out and "hard_reward: " in out


def test_the_loss_without_a_ratio_is_the_policy_gradients(train, gdpo, job):
    """With a rate of 0 the saved weights are those that sampled."""
    import dragon_ms

    idle = ("--lr_schedule", "{type: ConstantWarmUpLR, learning_rate: 1, warmup_steps: 1}", "--max_steps", 1)
    (job / "prompts.jsonl").write_text('{"prompt": "1 2", "wanted": "5"}')
    train("run", *gdpo(policy_clip_range=0), *idle)
    continuations, rewards = (open_checkpoint(job / "run").read(f"gdpo.{key}") for key in ("continuations", "rewards"))

    logits = dragon_ms.load("run")(np.c_[np.tile([1, 2], (16, 1)), continuations.clip(0)])[0].asnumpy()[:, 1:-1]
    log_probabilities = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
    chosen = np.take_along_axis(log_probabilities, continuations.clip(0)[..., None], 2)[..., 0] * (continuations >= 0)
    advantage = advantages(GdpoSettings(easy_weight=0.1), *rewards.reshape(2, 2, 8)).ravel()
    assert records(job / "run")[1]["loss"] == pytest.approx(-np.mean(chosen.sum(1) * advantage), abs=1e-5)
    assert (continuations[:, -1] == -1).any() and rewards[0].tolist() == ((continuations == 5).sum(1) / 4).tolist()


def test_a_fresh_process_resumes_in_mid_rollout(assert_resumes, gdpo, job):
    assert_resumes((3, 5), *gdpo(updates_per_rollout=3), fresh=True)

    steps = records(job / "broken")
    assert steps[1]["batch_hash"] == steps[3]["batch_hash"] and steps[1]["easy_reward"] == steps[3]["easy_reward"]
    assert steps[3]["loss"] < steps[2]["loss"] < steps[1]["loss"] == pytest.approx(0, abs=1e-9)


def test_a_reward_that_fails_is_named_and_the_steps_before_it_are_saved(train, gdpo, job):
    err = train("run", *gdpo(easy_reward="rewards:tires"), status=2).err
    assert "easy_reward (rewards:tires) failed on the prompt" in err and "rewards.py, line 12" in err
    assert open_checkpoint(job / "run").step == 2


@pytest.mark.parametrize(
    ("keys", "prompts", "words"),
    [
        ({"hard_reward": "nowhere:hits"}, None, "No module named 'nowhere'"),
        ({"hard_reward": "rewards:calls"}, None, "names no function"),
        ({"hard_reward": "rewards:says_nothing"}, None, "must return a number, but gave None"),
        ({}, '{"prompt": "1"}', "missing 1 required positional argument: 'wanted'"),
        ({}, "\n", "holds no prompt"),
        ({}, '{"prompt": "1"}\n{"text": "1"}', "line 2 must be an object"),
        ({}, "1 2", "line 1 is not JSON"),
        ({}, json.dumps({"prompt": "1 " * 14}), "line 1 has 14 tokens"),
        ({"prompts": "nowhere.txt"}, None, "nowhere.txt"),
    ],
)
def test_mistakes(train, gdpo, job, keys, prompts, words):
    if prompts:
        (job / "prompts.jsonl").write_text(prompts)
    assert words in train("run", *gdpo(**keys), status=2).err


@pytest.mark.parametrize("value", ["nan", "inf", "-inf"])
def test_a_reward_that_is_not_finite_is_named(value, tmp_path, monkeypatch):
    (tmp_path / "unsound.py").write_text("def reward(prompt, continuation): return float(continuation)")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(DataError, match=f"must return a number, but gave {value} for the prompt 'To be'"):
        Reward("hard_reward", "unsound:reward")(SimpleNamespace(text="To be", fields={}), value)
