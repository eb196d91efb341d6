"""A mistake gets one clear error and exit status 2, and changes nothing in the run folder."""

import errno
import os
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock

from dragon_ms.checkpoint import open_checkpoint
from dragon_ms.data import TrainBatches
from dragon_ms.errors import DataError
from dragon_ms.run_folder.metrics import MetricsFile, read_metrics
from tests.train.conftest import TEXT

RESUME = ("--resume_training", "--max_steps", 20)
MODEL = "--model.model_config."


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def change_batches(monkeypatch, change):
    read = TrainBatches.batch
    monkeypatch.setattr(TrainBatches, "batch", lambda self, step, rows: change(step, read(self, step, rows)))


def spoil_steps(monkeypatch, steps):
    factor = lambda step: np.float32(np.nan if step in steps else 1)  # noqa: E731
    change_batches(monkeypatch, lambda step, batch: batch | {"loss_mask": batch["loss_mask"] * factor(step)})


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ((), ["already holds a run", "--resume_training True", "--output_dir"]),
        ((*RESUME, MODEL + "n_layer", 2), ["n_layer was 1, and is 2", "load_checkpoint"]),
        ((*RESUME, MODEL + "dropout", 0.2, MODEL + "seq_length", 8), ["dropout was 0.1", "seq_length was 16"]),
        ((*RESUME, "--seed", 1), ["seed was 0, and is 1"]),
        ((*RESUME, "--batch_size", 4), ["global batch size was 2, and is 4"]),
        ((*RESUME, "--train_dataset.data_loader.path", "other.txt"), ["training data", "has changed"]),
        ((*RESUME, "--tokenizer.type", "char"), ["tokenizer was"]),
        ((*RESUME, "--load_checkpoint", "run/checkpoint/step_00000004"), ["has reached step 5", "another output_dir"]),
        ((*RESUME, "--generation", "{sample_after_training: true, prompt: ''}"), ["gives no tokens"]),
        (("--run_mode", "predict"), ["needs a prompt"]),
        (("--run_mode", "eval", MODEL + "n_embd", 32), ["embed has shape [259, 16], not [259, 32]"]),
        (("--run_mode", "eval", "--tokenizer.add_special_tokens", False), ["trained with another tokenizer"]),
    ],
)
def test_a_finished_run_is_protected(train, job, flags, words):
    train("run", "--max_steps", 5)
    (job / "other.txt").write_text(TEXT.upper())
    before = contents(job / "run")

    err = train("run", *flags, status=2).err

    assert all(word in err for word in words), err
    assert contents(job / "run") == before


@pytest.mark.parametrize(
    ("corpus", "flags", "word"),
    [
        (None, (), "corpus.txt"),
        ("", (), "empty"),
        ("too short", (), "seq_length"),
        (TEXT, ("--run_mode", "eval"), "Set load_checkpoint"),
        (TEXT, ("--load_checkpoint", "nowhere"), "nowhere does not exist"),
        (TEXT, ("--training.launch_mode", "resume_exact_run"), "holds no checkpoint"),
        (TEXT, ("--output_dir", "corpus.txt"), "it is a file"),
    ],
    ids=["missing", "empty", "short", "eval", "weights", "exact", "file"],
)
def test_a_job_that_cannot_start_writes_nothing(train, job, corpus, flags, word):
    (job / "corpus.txt").unlink() if corpus is None else (job / "corpus.txt").write_text(corpus)
    assert word in train("run", *flags, status=2).err
    assert not contents(job / "run")


@pytest.mark.skipif(Path("/dev/davinci_manager").exists(), reason="this machine has an NPU")
def test_ascend_without_an_npu_points_to_rehearse(train, job):
    err = train("run", "--device_target", "Ascend", status=2).err
    assert "no Ascend NPU" in err and "dragon rehearse" in err
    assert not (job / "run").exists()


def test_a_second_run_in_a_busy_folder(train, job):
    with FileLock(job / "run/.lock"):
        assert "Another run is using run" in train("run", "--resume_training", status=2).err
    assert not contents(job / "run")


def test_steps_with_a_non_finite_gradient_are_skipped_and_counted(train, job, monkeypatch):
    spoil_steps(monkeypatch, (2, 3, 6))
    train("run", "--max_steps", 4)
    outcome = train("run", "--resume_training")
    steps = [record for record in read_metrics(job / "run") if record["split"] == "train"]

    assert [record["step"] for record in steps if record["skipped"]] == [2, 3, 6]
    assert steps[1]["grad_norm"] is None and steps[-1]["loss"] < steps[0]["loss"]
    assert "Step 6 was skipped" in outcome.err and "10 steps, 3 of them skipped" in outcome.out
    assert open_checkpoint(job / "run").meta["counters"]["updates"] == 7


def test_a_series_of_them_stops_the_run(train, job, monkeypatch):
    spoil_steps(monkeypatch, range(6, 100))
    err = train("run", "--max_steps", 100, status=2).err

    assert "20 steps in a row, up to step 25" in err
    assert "20 steps in a row" in (job / "run/log/rank_0/info.log").read_text()
    assert np.isfinite(open_checkpoint(job / "run").read("encoder")).all()


def test_bad_data_in_mid_run_saves_the_steps_before_it(train, job, monkeypatch):
    def fail_at_7(step, batch):
        if step == 7:
            raise DataError("token id 300 is outside the vocabulary")
        return batch

    change_batches(monkeypatch, fail_at_7)
    assert "token id 300" in train("run", status=2).err
    assert open_checkpoint(job / "run").step == 6


@pytest.mark.parametrize("during", ["metrics", "save"])
def test_a_full_disk_loses_no_checkpoint(train, job, monkeypatch, assert_same_run, during):
    train("unbroken")
    train("run", "--max_steps", 4)

    def fail(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        if during == "metrics":
            patch.setattr(MetricsFile, "write", fail)
        else:
            patch.setattr("dragon_ms.checkpoint.store.write_rank", fail)
        err = train("run", "--resume_training", "--callbacks.0.keep_checkpoint_max", 1, status=2).err

    assert "space" in err or "full" in err
    assert open_checkpoint(job / "run").step == 4
    train("run", "--resume_training")
    assert_same_run("run", "unbroken")


@pytest.mark.parametrize("name", ["config.yaml", "config.json", "model.json", "metrics.jsonl"])
def test_a_folder_of_the_users_own_files_is_left_alone(job, train, name):
    (job / "mine").mkdir()
    (job / "mine" / name).write_text("{}")
    assert "a folder of its own" in train("mine", status=2).err
    assert contents(job / "mine") == {job / "mine" / name: b"{}"}
