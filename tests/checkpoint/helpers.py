"""A small model's tensors, and ranks that are threads."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from dragon_ms.checkpoint import CheckpointStore
from dragon_ms.config import parse_model_settings
from dragon_ms.data import ByteTokenizer
from dragon_ms.model.weights import initial_weights

SETTINGS = parse_model_settings(
    {"n_layer": 2, "n_embd": 8, "n_head": 2, "latent_total": 32, "vocab_size": 259, "rotary_embedding": "rope"}
)


def training_state(settings=SETTINGS, seed=0):
    weights = initial_weights(settings, seed)
    rng = np.random.default_rng(seed)
    moments = {
        f"{moment}.{name}": rng.random(weight.shape, np.float32)
        for name, weight in weights.items()
        for moment in ("adam_m", "adam_v")
        if name != "rope_frequencies"
    }
    return weights | moments


def saved_run(folder, step=7, settings=SETTINGS):
    """Makes `folder` a run with one checkpoint, and returns its tensors."""
    tensors = training_state(settings)
    ByteTokenizer().save(folder / "tokenizer")
    CheckpointStore(folder).save(step, tensors, {"model": settings.to_mapping()})
    return tensors


def assert_same(actual, expected):
    assert actual.dtype == expected.dtype
    assert actual.shape == expected.shape
    assert actual.tobytes() == expected.tobytes()


class ThreadRank:
    def __init__(self, rank, slots, barrier):
        self.rank, self.size, self._slots, self._barrier = rank, len(slots), slots, barrier

    def gather(self, value):
        self._slots[self.rank] = json.dumps(value)
        self._barrier.wait()
        values = [json.loads(slot) for slot in self._slots]
        self._barrier.wait()
        return values


def on_ranks(size, work):
    """Calls `work(world)` on every rank at once, and returns their futures."""
    slots, barrier = [None] * size, threading.Barrier(size, timeout=30)
    with ThreadPoolExecutor(size) as pool:
        return [pool.submit(work, ThreadRank(rank, slots, barrier)) for rank in range(size)]
