"""MindFormers' own Trainer builds and trains our Cell from the file that our trainer reads."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import dragon_ms
from dragon_ms.run_folder.metrics import read_metrics
from tests.data.corpora import write_corpus
from tests.tiers import rare, slow

CONFIG = Path(__file__).parents[2] / "configs" / "mindformers" / "bdh.yaml"
STEPS = 6

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="MindFormers' loader needs a C++ compiler")


def tiny_job(folder):
    corpus = write_corpus(folder.with_suffix(".data"), [np.r_[np.arange(length) % 11, 11] for length in range(20, 40)])
    model = "{n_layer: 2, n_embd: 16, n_head: 2, latent_total: 64, seq_length: 16, vocab_size: 12}"
    data = f"{{seq_length: 16, eod: 11, eod_mask_loss: true, data_path: [{corpus}], path_to_cache: {folder}}}"
    return [
        f"output_dir={folder}",
        f"model.model_config={model}",
        f"train_dataset.data_loader={{sizes: [{2 * STEPS}, 0, 0], config: {data}}}",
        "runner_config.batch_size=2",
        "lr_schedule.learning_rate=0.02",
        # MindFormers rounds the betas to float32, and a tiny eps would turn rounding errors into whole steps.
        "optimizer={betas: [0.5, 0.75], eps: 1e-3}",
    ]


def in_mindformers(folder, *overrides):
    command = [sys.executable, "-m", "dragon_ms.train.in_mindformers", CONFIG, *tiny_job(folder), *overrides]
    return subprocess.run(command, capture_output=True, text=True, cwd=CONFIG.parents[2], check=False)


def logged_losses(outcome):
    assert outcome.returncode == 0, outcome.stderr
    return [float(loss) for loss in re.findall(r"step:\[.*?loss: ?\[? *([\d.]+)", outcome.stdout + outcome.stderr)]


def test_its_losses_are_ours(tmp_path):
    theirs = logged_losses(in_mindformers(tmp_path / "theirs"))
    dragon_ms.train(
        dragon_ms.load_config(CONFIG, [*tiny_job(tmp_path / "ours"), "generation.sample_after_training=no"])
    )
    ours = [record["loss"] for record in read_metrics(tmp_path / "ours") if record["split"] == "train"]
    assert len(ours) >= STEPS
    assert ours[0] - ours[STEPS - 1] > 0.1
    np.testing.assert_allclose(theirs[:STEPS], ours[:STEPS], rtol=0, atol=2e-5)


@pytest.mark.exhaustive
def test_it_learns_with_dropout(tmp_path):
    plain, dropping = (
        logged_losses(in_mindformers(tmp_path / f"{rate}", f"model.model_config.dropout={rate}")) for rate in (0, 0.3)
    )
    assert dropping[0] != plain[0]
    assert dropping[0] - dropping[STEPS - 1] > 0.1


@pytest.mark.parametrize(
    ("override", "message"),
    [
        rare("model.model_config.n_embed=8", "did you mean n_embd"),
        ("training.tbptt_chunk_size=8", "would ignore training"),
        rare("optimizer.weight_decay_final=0", "would ignore optimizer.weight_decay_final"),
        rare("optimizer.type=BitNetAdamW", "has no BitNetAdamW"),
        slow("lr_schedule={type: cosine, learning_rate: 0.1}", "has no schedule cosine"),
    ],
)
def test_a_key_that_mindformers_would_pass_over_is_refused(tmp_path, override, message):
    outcome = in_mindformers(tmp_path / "run", override)
    assert (outcome.returncode, message in outcome.stderr) == (2, True)
