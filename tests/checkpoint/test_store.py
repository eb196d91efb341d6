import errno
import json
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


def test_a_damaged_checkpoint_does_not_push_out_a_whole_one(tmp_path):
    flip_a_bit(rank_file(store_with(tmp_path, [1, 3]).path_of(3), 0))
    store = CheckpointStore(tmp_path, keep=2)
    store.latest()
    store.save(2, tensors_of(2), {})
    store.save(4, tensors_of(4), {})
    assert store.steps() == [2, 3, 4]
    store.save(3, tensors_of(3), {})
    assert open_checkpoint(store.path_of(3)).step == 3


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
