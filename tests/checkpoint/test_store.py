import errno
import json
import math
import os
import shutil
import stat
import threading
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from dragon_ms.checkpoint import CheckpointStore, open_checkpoint, step_folder, together
from dragon_ms.checkpoint.step_folder import rank_file
from dragon_ms.checkpoint.tensors import BFLOAT16
from dragon_ms.data import ByteTokenizer
from dragon_ms.errors import CheckpointError, DataError, DragonError
from dragon_ms.run_folder.paths import RunFolder
from dragon_ms.train.saving import DivergenceWatch
from tests.checkpoint.helpers import assert_same, on_ranks


def tensors_of(step):
    return {"weight": np.full((4, 6), step, np.float32)}


def store_with(folder, steps, **options):
    store = CheckpointStore(folder, **options)
    for step in steps:
        store.save(step, tensors_of(step), {})
    store.wait()
    return store


def test_every_kind_of_array_reloads_bit_for_bit(tmp_path):
    matrix = np.random.default_rng(0).normal(size=(5, 7)).astype(np.float32)
    tensors = {
        "transposed": matrix.T,
        "columns": matrix[:, 1:6:2],
        "bfloat16": matrix.astype(BFLOAT16),
        "odd_bytes": np.arange(3, dtype=np.uint8),
        "scalar": np.array(2**40),
        "empty": np.zeros((0, 3), np.float32),
        "not_finite": np.array([np.nan, -np.inf, -0.0], np.float32),
    }
    folder = CheckpointStore(tmp_path).save(3, tensors, {"counters": {"updates": 3}})
    checkpoint, by_library = CheckpointStore(tmp_path).latest(), load_file(rank_file(folder, 0))
    assert (checkpoint.path.name, checkpoint.step, checkpoint.meta) == (
        "step_00000003",
        3,
        {"counters": {"updates": 3}},
    )
    assert json.loads((folder / "meta.json").read_text())["format_version"] == 1
    for name, array in tensors.items():
        assert_same(checkpoint.read(name), array)
        assert by_library[name].dtype.name == array.dtype.name
        assert_same(by_library[name].view(array.dtype), array)  # MindSpore registers a bfloat16 type of its own


def test_files_get_the_permissions_of_the_umask(tmp_path):
    (tmp_path / "usual").touch()
    saved = rank_file(store_with(tmp_path, [1]).path_of(1), 0)
    assert stat.S_IMODE(saved.stat().st_mode) == stat.S_IMODE((tmp_path / "usual").stat().st_mode)


def test_a_run_without_checkpoints_has_no_latest(tmp_path):
    assert CheckpointStore(tmp_path).latest() is None
    assert not any(tmp_path.iterdir())


def test_the_newest_and_the_earliest_best_are_kept(tmp_path):
    for step, loss in enumerate([float("nan"), 3.0, 1.0, 1.0, None, 2.0, 2.5], start=1):
        CheckpointStore(tmp_path, keep=2).save(step, tensors_of(step), {"valid_loss": loss})
    assert sorted(os.listdir(tmp_path / "checkpoint")) == ["step_00000003", "step_00000006", "step_00000007"]


def test_no_limit_keeps_all(tmp_path):
    assert store_with(tmp_path, range(1, 8), keep=None).steps() == list(range(1, 8))


def test_an_asynchronous_save_holds_the_values_of_its_moment(tmp_path, monkeypatch):
    may_write, write = threading.Event(), step_folder.write_tensors
    monkeypatch.setattr(step_folder, "write_tensors", lambda *args: may_write.wait(30) and write(*args))
    store, tensors = CheckpointStore(tmp_path, async_save=True), tensors_of(1)
    store.save(1, tensors, {})
    assert store.steps() == []
    tensors["weight"] += 1
    may_write.set()
    assert_same(store.latest().read("weight"), tensors_of(1)["weight"])


def truncate(path):
    path.write_bytes(path.read_bytes()[:-9])


def change_the_step(path):
    path.write_text(path.read_text().replace('"step": 2', '"step": 3'))


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-5] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("file", "damage", "words"),
    [
        ("rank_0/tensors.safetensors", truncate, "is truncated"),
        ("rank_0/tensors.safetensors", flip_a_bit, "bytes have changed"),
        ("rank_0/tensors.safetensors", Path.unlink, "is missing"),
        ("meta.json", truncate, "cut short"),
        ("meta.json", change_the_step, "has changed since it was saved"),
        ("meta.json", Path.unlink, "No such file"),
    ],
)
def test_a_damaged_checkpoint_is_named_and_passed_over(tmp_path, caplog, file, damage, words):
    store = store_with(tmp_path, [1, 2])
    damage(store.path_of(2) / file)
    assert store.latest().step == open_checkpoint(tmp_path).step == 1
    assert str(store.path_of(2) / file) in caplog.text
    assert words in caplog.text
    with pytest.raises(CheckpointError, match=words):
        open_checkpoint(store.path_of(2))


def test_a_run_whose_checkpoints_are_all_damaged_does_not_start_afresh(tmp_path):
    store = store_with(tmp_path, [1])
    truncate(rank_file(store.path_of(1), 0))
    with pytest.raises(CheckpointError, match=r"No checkpoint in .* is whole"):
        store.latest()


def test_a_damaged_checkpoint_is_moved_aside_and_neither_overwritten_nor_counted(tmp_path):
    store, damaged = store_with(tmp_path, [1, 3], keep=2), []
    for _ in range(2):
        flip_a_bit(file := rank_file(store.path_of(3), 0))
        damaged.append(file.read_bytes())
        assert store.latest().step == 1
        assert store.steps() == [1, 3]  # a job that is then refused has changed nothing
        store.save(3, tensors_of(3), {})
    truncate(rank_file(store.path_of(3), 0))
    store.save(4, tensors_of(4), {})

    aside = [store.folder / f"damaged_step_00000003{suffix}" for suffix in ("", ".1", ".2")]
    assert sorted(store.folder.iterdir()) == [*aside, store.path_of(1), store.path_of(4)]
    assert [rank_file(folder, 0).read_bytes() for folder in aside[:2]] == damaged


def fail_to_read(monkeypatch, method, path, times):
    """The next `times` calls of this method of `path` meet an I/O error."""
    call, failures = getattr(Path, method), iter(range(times))

    def flaky(self, *args, **options):
        if self == path and next(failures, None) is not None:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return call(self, *args, **options)

    monkeypatch.setattr(Path, method, flaky)
    monkeypatch.setattr("dragon_ms.checkpoint.store.READ_RETRY_PAUSES", (0, 0))


@pytest.mark.parametrize(
    ("method", "file"),
    [("open", "meta.json"), ("open", "rank_0/tensors.safetensors"), ("stat", "rank_0/tensors.safetensors")],
)
def test_a_read_error_is_tried_again_and_is_never_damage(tmp_path, monkeypatch, method, file):
    store = store_with(tmp_path, [1, 2])
    fail_to_read(monkeypatch, method, store.path_of(2) / file, times=8)
    for find in (store.latest, lambda: open_checkpoint(tmp_path)):
        with pytest.raises(CheckpointError, match=r"Input/output error\. That need not be damage"):
            find()
    assert store.latest().step == 2


def test_a_folder_that_cannot_be_listed_is_not_empty(tmp_path, monkeypatch):
    store = store_with(tmp_path, [1])
    fail_to_read(monkeypatch, "iterdir", store.folder, times=1)
    with pytest.raises(CheckpointError, match="Input/output error"):
        store.latest()


def test_pruning_comes_back_to_a_checkpoint_that_it_could_not_read(tmp_path, monkeypatch):
    store = store_with(tmp_path, [1], keep=1)
    fail_to_read(monkeypatch, "open", store.path_of(1) / "meta.json", times=1)
    store.save(2, tensors_of(2), {})
    assert store.steps() == [1, 2]
    store.save(3, tensors_of(3), {})
    assert os.listdir(store.folder) == ["step_00000003"]


def test_a_checkpoint_is_not_pruned_while_it_is_read(tmp_path):
    store = store_with(tmp_path, [1], keep=1)
    reader = open_checkpoint(tmp_path)
    store.save(2, tensors_of(2), {})
    assert_same(reader.read("weight"), tensors_of(1)["weight"])
    del reader
    store.save(3, tensors_of(3), {})
    assert store.steps() == [3]


def test_a_reader_whose_checkpoint_goes_before_it_is_opened_takes_the_newer_one(tmp_path, monkeypatch, caplog):
    store, open_file = store_with(tmp_path, [1], keep=1), Path.open

    def save_first(path, *args):
        monkeypatch.undo()
        store.save(2, tensors_of(2), {})
        return open_file(path, *args)

    monkeypatch.setattr(Path, "open", save_first)
    assert (open_checkpoint(tmp_path).step, caplog.text) == (2, "")


@pytest.mark.parametrize(
    ("losses", "kept"),
    [
        ([3, 2.9, 3.1, 2.8, 2.7, 2.7], [6]),
        ([3, 2.9, 2.8, math.nan, math.nan, math.nan], [2, 6]),  # step 3's update is what ruined the weights
        ([3, 2.9, 2.8, 9, 6, 5.5], [2, 6]),
        ([3, 2.9, math.nan, 4, 2.8, 2.7], [6]),
    ],
    ids=["noise", "not finite", "finite", "recovered"],
)
def test_the_last_checkpoint_before_a_divergence_stays(tmp_path, losses, kept):
    store, watch = CheckpointStore(tmp_path, keep=1), DivergenceWatch()
    for step, loss in enumerate([*losses, losses[-1]], start=1):
        watch.observe(step, loss, skipped=False)
        store.vouch_for(watch.sound_step)
        if step <= len(losses):
            store.save(step, tensors_of(step), {})
    assert store.steps() == kept


def test_the_clocks_checkpoints_push_out_no_others(tmp_path):
    store, kept = CheckpointStore(tmp_path, keep=2), []
    for step in range(1, 9):
        store.save(step, tensors_of(step), {"by_clock": step % 3 != 0})
        kept.append(store.steps())
    assert kept == [[1], [1, 2], [2, 3], [3, 4], [3, 5], [3, 6], [3, 6, 7], [3, 6, 8]]


def test_losses_on_different_samples_are_not_compared(tmp_path):
    store = CheckpointStore(tmp_path, keep=1)
    for step, (samples, loss) in enumerate([("a", 2.0), ("a", 1.0), ("b", 3.0), ("b", 4.0), ("b", 5.0)], start=1):
        store.save(step, tensors_of(step), {"valid_loss": loss, "valid_samples": samples})
    assert store.steps() == [2, 3, 5]


def test_a_save_follows_a_folder_that_is_moved_in_the_middle_of_it(tmp_path, monkeypatch):
    run, write = tmp_path / "run", step_folder.write_tensors
    store_with(run, [1])
    store = CheckpointStore(RunFolder(run, "job"), keep=1)

    def move_first(*args):
        monkeypatch.undo()
        run.rename(tmp_path / "moved")
        store_with(run, [1])
        return write(*args)

    monkeypatch.setattr(step_folder, "write_tensors", move_first)
    store.save(2, tensors_of(2), {})
    assert os.listdir(run / "checkpoint") == ["step_00000001"]
    assert list((tmp_path / "moved/checkpoint").iterdir()) == [store.path_of(2)]


def test_a_later_format_is_refused_and_not_passed_over(tmp_path):
    store = store_with(tmp_path, [1, 2])
    (store.path_of(2) / "meta.json").write_text('{"format_version": 2}')
    with pytest.raises(CheckpointError, match=r"format version 2.*Upgrade"):
        store.latest()


@pytest.mark.parametrize("async_save", [False, True])
def test_a_full_disk_is_reported_and_loses_nothing(tmp_path, monkeypatch, async_save):
    store = store_with(tmp_path, [1], keep=1, async_save=async_save)

    def no_space(descriptor):
        if stat.S_ISREG(os.fstat(descriptor).st_mode):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(CheckpointError, match="step_00000002: the disk is full"):
        patch.setattr(os, "fsync", no_space)
        store.save(2, tensors_of(2), {})
        store.wait()
    assert os.listdir(store.folder) == ["step_00000001"]
    store.save(2, tensors_of(2), {})
    assert store.latest().step == 2


@pytest.mark.parametrize("step", [1, 2], ids=["same step again", "next step"])
def test_a_kill_at_any_moment_of_a_save_leaves_a_whole_checkpoint(tmp_path, monkeypatch, step):
    run = tmp_path / "run"
    store, moments = store_with(run, [1], keep=1), []

    def with_snapshot(call):
        def snapshot_first(*args, **options):
            moments.append(shutil.copytree(run, tmp_path / f"moment_{len(moments)}"))
            return call(*args, **options)

        return snapshot_first

    # The commit waits for the write, so that no snapshot sees two threads at work.
    monkeypatch.setattr(threading.Thread, "start", threading.Thread.run)
    monkeypatch.setattr(threading.Timer, "run", lambda timer: None)
    monkeypatch.setattr(threading.Timer, "start", lambda timer: None)
    with monkeypatch.context() as patch:
        for owner, name in [(os, "fsync"), (Path, "rename"), (Path, "replace"), (os, "unlink"), (os, "rmdir")]:
            patch.setattr(owner, name, with_snapshot(getattr(owner, name)))
        store.save(step, tensors_of(step), {})

    assert len(moments) > 10
    for moment in moments:
        relaunched = CheckpointStore(moment, keep=1)
        found = relaunched.latest()
        assert_same(found.read("weight"), tensors_of(found.step)["weight"])
        relaunched.save(3, tensors_of(3), {})
        assert os.listdir(relaunched.folder) == ["step_00000003"]


def test_a_checkpoint_is_found_by_any_path_that_leads_to_it(tmp_path):
    folder = store_with(tmp_path, [5]).path_of(5)
    for path in (tmp_path, folder.parent, folder, folder / "meta.json", folder / "rank_0", rank_file(folder, 0)):
        assert open_checkpoint(path).path == folder


@pytest.mark.parametrize(
    ("damage", "words"), [(truncate, "is truncated"), (flip_a_bit, "bytes have changed"), (Path.unlink, "is missing")]
)
def test_a_checkpoint_with_a_damaged_tokenizer_is_passed_over(tmp_path, caplog, damage, words):
    ByteTokenizer().save(tmp_path / "tokenizer")
    store = store_with(tmp_path, [1, 2])
    damage(file := store.path_of(2) / "tokenizer/dragon_tokenizer.json")
    assert store.latest().step == open_checkpoint(tmp_path).step == 1
    assert str(file) in caplog.text and words in caplog.text


@pytest.mark.parametrize(
    ("raised", "shared"), [(DataError, DataError), (CheckpointError, CheckpointError), (OSError, DragonError)]
)
def test_one_ranks_mistake_is_raised_on_all_as_the_same_kind(raised, shared):
    def act(world):
        if world.rank == 1:
            raise raised("no luck")

    first, second = (each.exception() for each in on_ranks(2, lambda world: together(world, lambda: act(world))))
    assert (type(first), str(first), type(second)) == (shared, "rank 1: no luck", raised)
