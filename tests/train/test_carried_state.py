"""Truncated backpropagation: values cross the borders of chunks and steps, and gradients do not."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from dragon_ms.inference.scoring import Scorer
from tests.train.tiny import batch_of, make_step, reader, snapshot, tiny_config

VOCABULARY, WINDOW, ROWS = 16, 4, 16
SHAPE = {"vocab_size": VOCABULARY, "dropout": 0, "initialization": {"kind": "simple_normal"}}
STREAMS = {
    "runner_config": {"batch_size": ROWS // 2, "gradient_accumulation_steps": 2},
    "training": {"tbptt_chunk_size": WINDOW, "tbptt_persist_across_steps": True},
}


@pytest.fixture(scope="module")
def compiled():
    step = make_step(tiny_config(STREAMS, **SHAPE, seq_length=WINDOW))
    return step, snapshot(step), step.counters()


@pytest.fixture
def streaming(compiled):
    step, tensors, counters = compiled
    step.restore(reader(tensors), counters)
    return step


def windows(tokens):
    starts = range(0, tokens.shape[1] - 1, WINDOW)
    return [batch_of(tokens[:, start : start + WINDOW + 1], first_position=start) for start in starts]


def in_one_call(step, batch):
    return Scorer(step.model, ROWS)(batch)


def test_chunks_give_the_whole_loss_and_the_sum_of_their_own_gradients(streaming):
    tokens = np.random.default_rng(0).integers(VOCABULARY, size=(ROWS, 2 * WINDOW + 3))
    config = {**STREAMS, "training": {"tbptt_chunk_size": WINDOW}, "optimizer": {"betas": [0, 0]}}
    chunked = make_step(tiny_config(config, **SHAPE, seq_length=2 * WINDOW + 2))
    batch = batch_of(tokens, loss_mask=np.arange(2 * WINDOW + 2) < np.full((ROWS, 1), 2 * WINDOW))
    total, count = in_one_call(streaming, batch_of(tokens[:, : 2 * WINDOW + 1]))

    first, again = chunked(batch, 1, 0.0), chunked(batch, 2, 0.0)
    moments = []
    for number, window in enumerate(windows(tokens)[:2], 1):
        streaming(window, number, 0.0)
        moments.append(snapshot(streaming)["adam_m.encoder"])

    assert first == again
    assert first.loss == pytest.approx(total / count, rel=1e-6)
    assert first.loss == pytest.approx(np.divide(*chunked.evaluate(batch)), rel=1e-6)
    # The moment is 0.1 of the first window's gradient, and then 0.9 of that and 0.1 of the second's.
    mean_gradient = (10 * moments[0] + 10 * (moments[1] - 0.9 * moments[0])) / 2
    np.testing.assert_allclose(snapshot(chunked)["adam_m.encoder"], mean_gradient, atol=1e-5 * abs(mean_gradient).max())


def test_a_stream_of_windows_scores_like_the_whole_document(streaming):
    tokens = np.random.default_rng(1).integers(VOCABULARY, size=(ROWS, 2 * WINDOW + 1))
    losses = [streaming(window, number, 0.0).loss for number, window in enumerate(2 * windows(tokens), 1)]

    assert np.mean(losses[:2]) == pytest.approx(np.divide(*in_one_call(streaming, batch_of(tokens))), rel=1e-6)
    assert losses[2:] == losses[:2]  # a new document clears the state


def test_a_spoilt_state_is_dropped(streaming):
    first, second = windows(np.random.default_rng(2).integers(VOCABULARY, size=(ROWS, 2 * WINDOW + 1)))
    streaming(first, 1, 1e-3)
    tensors = snapshot(streaming)
    tensors["state.0.rho"][3] = np.nan
    streaming.restore(reader(tensors), streaming.counters())

    assert [streaming(second, number, 1e-3).skipped for number in (2, 3)] == [True, False]


@pytest.mark.parametrize("carried", [True, False])
def test_an_answer_in_the_window_before_is_learned_only_with_carried_state(streaming, carried):
    """The first window repeats a key, the second is blank, and the token after it is the key again."""
    random, keys, losses = np.random.default_rng(3), 4, []
    for document in range(100):
        tokens = np.full((ROWS, 2 * WINDOW + 1), VOCABULARY - 1)
        tokens[:, :WINDOW] = tokens[:, -1:] = random.integers(keys, size=(ROWS, 1))
        first, second = windows(tokens)
        second["loss_mask"][:, :-1] = 0
        second["resets"][:, 0] = not carried
        streaming(first, 2 * document + 1, 1e-2)
        losses.append(streaming(second, 2 * document + 2, 1e-2).loss)

    if carried:
        assert np.mean(losses[-10:]) < 0.1
    else:
        assert np.mean(losses[-10:]) > 0.95 * np.log(keys)


MEASURE = """
import re, sys, numpy as np
from tests.train.tiny import batch_of, make_step, tiny_config
for length in map(int, sys.argv[1:]):
    config = tiny_config({"training.tbptt_chunk_size": 256}, vocab_size=16, latent_total=8192, seq_length=length)
    make_step(config)(batch_of(np.ones((2, length + 1))), 1, 1e-3)
    print(int(re.findall("VmHWM:(.*)kB", open("/proc/self/status").read())[0]) / 1024)
"""


def test_memory_does_not_grow_with_the_length():
    """Keeping one value a neuron for each of the longer batch's tokens would take 335 MB."""
    command = [sys.executable, "-c", MEASURE, "512", "5120"]
    short, long = map(float, subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True).split())
    assert long - short < 60
