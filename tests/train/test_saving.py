"""A run's work is kept: by the clock, through a divergence, and whatever becomes of its folder."""

import errno
import os
import shlex
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest

from dragon_ms.checkpoint import CheckpointStore, open_checkpoint
from dragon_ms.config import parse_config
from dragon_ms.parallel import World
from dragon_ms.train import saving
from dragon_ms.train.setup import folder
from tests.train.conftest import RUN, after_steps, interrupt_after, records
from tests.train.test_bad_input import contents, spoil_steps

RARELY = ("--callbacks.0.save_checkpoint_steps", 1000)


def advice_in(err, after):
    return shlex.split(err.rpartition(after)[2].strip().removesuffix("."))


@pytest.mark.parametrize(
    ("flags", "steps"), [((), [4, 8, 10]), (("--callbacks.0.save_checkpoint_seconds", 0), [10])], ids=["default", "off"]
)
def test_checkpoints_are_at_most_30_minutes_apart(train, job, monkeypatch, assert_same_run, flags, steps):
    train("unbroken")
    seconds = [0]
    monkeypatch.setattr(saving, "time", SimpleNamespace(monotonic=lambda: sum(seconds)))
    after_steps(monkeypatch, range(11), lambda: seconds.append(7 * 60))

    train("run", *RARELY, *flags)

    assert CheckpointStore(job / "run").steps() == steps
    if not flags:
        train("branch", "--resume_training", "--load_checkpoint", "run/checkpoint/step_00000004")
        assert records(job / "branch")[10]["loss"] == records(job / "run")[10]["loss"]
    assert_same_run("run", "unbroken")


def test_a_hang_up_saves_and_stops(train, job, monkeypatch):
    previous = signal.signal(signal.SIGHUP, lambda *_: None)  # the tests may run under nohup
    try:
        interrupt_after(monkeypatch, (3,), signal.SIGHUP)
        assert "Step 3 is saved" in train("run", status=143).err
    finally:
        signal.signal(signal.SIGHUP, previous)


@pytest.mark.parametrize("transfers", [False, True], ids=["fresh", "transfer"])
def test_the_advice_after_a_divergence_leads_back_to_the_unbroken_run(train, job, monkeypatch, transfers):
    flags = ("--callbacks.0.save_checkpoint_steps", 2, "--callbacks.0.keep_checkpoint_max", 1)
    flags += ("--training.max_skipped_steps", 4, "--do_eval", False)
    if transfers:
        train("parent", "--max_steps", 1)
        flags += ("--load_checkpoint", "parent", "--training.init_transfer.fresh_top_layers", 1)
    train("unbroken", *flags)
    with monkeypatch.context() as patch:
        spoil_steps(patch, range(5, 11))
        err = train("run", *flags, status=2).err
    assert CheckpointStore(job / "run").steps() == [2, 6]

    train("run", *flags, *advice_in(err, "go on from step 2 with"))

    assert records(job / "NEW")[10]["loss"] == records(job / "unbroken")[10]["loss"]


def test_a_job_follows_its_folder_and_leaves_the_name_to_the_next_run(train, job, monkeypatch, assert_same_run):
    train("unbroken")
    train("new", "--max_steps", 2)
    theirs = contents(job / "new")
    after_steps(monkeypatch, (2,), lambda: ((job / "run").rename(job / "moved"), (job / "new").rename(job / "run")))

    assert f"The model is in {job / 'moved'}" in train("run").out

    assert_same_run("moved", "unbroken")
    (job / "run").rename(job / "new")
    assert contents(job / "new") == theirs


@pytest.mark.parametrize(("step", "is_deleted"), [(5, True), (10, False)], ids=["deleted", "lock removed"])
def test_a_job_that_loses_its_folder_saves_beside_it_and_stops(train, job, monkeypatch, step, is_deleted):
    train("unbroken", "--max_steps", 11)
    theirs = {}

    def take_over():
        shutil.rmtree(job / "run") if is_deleted else (job / "run/.lock").unlink()
        with folder.hold(parse_config(RUN | {"output_dir": "run"}), World()) as home:
            folder.begin_writing(home, World())
        theirs.update(contents(job / "run"))

    with monkeypatch.context() as patch:
        after_steps(patch, (step,), take_over)
        err = train("run", "--callbacks.0.async_save", is_deleted, status=2).err

    ours_are_open = {path for path in theirs if {"log", "tensorboard"} & set(path.parts)}
    assert contents(job / "run").keys() == theirs.keys()
    assert all(contents(job / "run")[path] == theirs[path] for path in theirs.keys() - ours_are_open)
    (refuge,) = job.glob("run.rescued_*")
    assert open_checkpoint(refuge).step == step and open_checkpoint(refuge).tokenizer_dir
    train("run", "--max_steps", 11, *advice_in(err, "continue with"))
    assert records(refuge)[11]["loss"] == records(job / "unbroken")[11]["loss"]


def test_checkpoints_keep_their_tokenizer_when_the_runs_is_deleted(train, job, monkeypatch):
    after_steps(monkeypatch, (5,), lambda: shutil.rmtree(job / "run/tokenizer"))
    train("run")
    assert open_checkpoint(job / "run").tokenizer_dir


def test_a_tokenizer_that_the_user_left_in_the_folder_is_kept(train, job):
    (job / "run/tokenizer").mkdir(parents=True)
    (job / "run/tokenizer/vocab.json").write_text("mine")
    train("run", "--max_steps", 1)
    assert (job / "run/tokenizer.original/vocab.json").read_text() == "mine"


def test_a_failed_background_save_stops_the_run_at_once(train, job, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("dragon_ms.checkpoint.store.write_rank", fail)
    flags = ("--max_steps", 1000, "--callbacks.0.save_checkpoint_steps", 30, "--callbacks.0.async_save", True)
    assert "the disk is full" in train("run", *flags, "--do_eval", False, status=2).err
    assert max(records(job / "run")) < 60


def test_a_crash_lets_the_background_save_end(train, job, monkeypatch):
    after_steps(monkeypatch, (5,), lambda: 1 / 0)
    monkeypatch.setattr("dragon_ms.checkpoint.store._POLL_SECONDS", 0.5)
    with pytest.raises(ZeroDivisionError):
        train("run", "--callbacks.0.async_save", True)
    assert open_checkpoint(job / "run").step == 4


def test_a_full_disk_under_tensorboard_reaches_the_loop(train, job, monkeypatch):
    def fill():
        (events,) = (job / "run/tensorboard").iterdir()
        (descriptor,) = (int(link.name) for link in Path("/proc/self/fd").iterdir() if link.resolve() == events)
        with open("/dev/full", "wb") as full:
            os.dup2(full.fileno(), descriptor)

    after_steps(monkeypatch, (2,), fill)
    assert "No space left" in train("run", "--max_steps", 1000, *RARELY, status=2).err
