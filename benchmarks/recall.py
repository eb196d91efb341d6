"""Does a memory keep a key from an earlier window? `quality.py` runs it.

A record begins with one of eight capital letters. Random filler follows, and now and then a question mark and the key.
The test asks only once, in the third window. Guessing is right one time in eight.
"""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np

import dragon_ms
from dragon_ms.config import parse_config

MODELS = {"`alibi`, the default": {}, "Gated": {"gating": {"enabled": True}}}
KEYS, FILLER = np.frombuffer(b"ABCDEFGH", np.uint8), np.frombuffer(b"abcd", np.uint8)
WINDOW, WINDOWS, ASKED_AT, TRIALS, STEPS = 32, 4, 80, 200, 1500


def records(rng: np.random.Generator, count: int) -> np.ndarray:
    rows = rng.choice(FILLER, (count, WINDOW * WINDOWS))
    rows[:, 0] = rng.choice(KEYS, count)
    return rows


def recalled(model: dict[str, Any], folder: Path) -> int:
    rng = np.random.default_rng(0)
    rows = records(rng, 4 * STEPS + 1)
    for row in rows:
        places = np.cumsum(rng.integers(3, 2 * WINDOW, 16))
        places = places[places < len(row) - 1]
        row[places], row[places + 1] = ord("?"), row[0]
    folder.mkdir()
    (folder / "text.txt").write_bytes(rows.tobytes())
    shape = {"n_layer": 1, "n_embd": 32, "n_head": 2, "latent_total": 128, "seq_length": WINDOW, "dropout": 0}
    job = {
        **{"output_dir": str(folder / "run"), "do_eval": False, "generation": {"sample_after_training": False}},
        "model": {"model_config": shape | model},
        "train_dataset": {"data_loader": {"type": "TextDataLoader", "path": str(folder / "text.txt")}},
        "training": {"tbptt_persist_across_steps": True, "min_logical_block_size": WINDOW * WINDOWS},
        "runner_config": {"batch_size": 16, "max_steps": STEPS},
        "optimizer": {"type": "Muon", "learning_rate": 1e-2},
        "callbacks": [{"type": "MFLossMonitor", "per_print_times": STEPS}],
    }
    with redirect_stdout(sys.stderr):
        dragon_ms.train(parse_config(job))

    trained, tests, state = dragon_ms.load(folder / "run"), records(rng, TRIALS), None
    tests[:, ASKED_AT] = ord("?")
    for start in range(0, ASKED_AT + 1, WINDOW):
        logits, state = trained(tests[:, start : start + WINDOW], state)
    return int((KEYS[logits.asnumpy()[:, ASKED_AT % WINDOW, KEYS].argmax(1)] == tests[:, 0]).sum())
