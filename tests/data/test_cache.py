import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from dragon_ms.data import batch_hash, build_dataset, join_row_hashes
from dragon_ms.errors import DataError
from dragon_ms.files.cache import Cache
from tests.data.corpora import GOLDEN, megatron, opened, prose, settings, text

RANK = """
import json, os, sys
from dragon_ms.config import parse_config
from dragon_ms.data import open_data, row_hashes

built = []
sys.addaudithook(lambda event, args: event == "os.rename" and os.path.isdir(args[0]) and built.append(1))
print(flush=True)
sys.stdin.readline()
opened = [open_data(parse_config(job)) for job in json.loads(sys.argv[1])]
rows = [[data.fingerprint, int(row_hashes(data.train.batch(5, [int(sys.argv[2])]))[0])] for data in opened]
print(json.dumps({"rows": rows, "entries": len(built), "frameworks": "mindspore" in sys.modules}))
"""


def test_eight_ranks_build_each_entry_once_and_read_one_global_batch(tmp_path):
    (tmp_path / "a.txt").write_text(prose(200), "utf-8")
    cache = tmp_path / "cache"
    blend = megatron([3, GOLDEN / "web_u16", 7, GOLDEN / "code_i32"], (100_000, 0, 0), path_to_cache=str(cache))
    jobs = [
        {"data_loader": blend, "batch_size": 8, "vocab_size": 131072},
        {"data_loader": text(tmp_path / "a.txt", cache_dir=str(cache)), "batch_size": 8, "tokenizer": {"type": "char"}},
    ]
    command = [sys.executable, "-c", RANK, json.dumps([settings(**job) for job in jobs])]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    ranks = [
        subprocess.Popen([*command, str(rank)], env=os.environ | {"PYTHONHASHSEED": str(rank)}, **pipes)
        for rank in range(8)
    ]
    for rank in ranks:
        rank.stdout.readline()
    for rank in ranks:
        print(file=rank.stdin, flush=True)
    reports = [json.loads(rank.communicate(timeout=120)[0]) for rank in ranks]

    assert sum(report["entries"] for report in reports) == len(list(cache.glob("*/*/files.json"))) == 5
    assert not any(report["frameworks"] for report in reports)
    for number, job in enumerate(jobs):
        data = opened(**job)
        fingerprints, hashes = zip(*(report["rows"][number] for report in reports), strict=True)
        assert set(fingerprints) == {data.fingerprint}
        assert join_row_hashes(hashes) == batch_hash(data.train.batch(5))


def test_nothing_is_written_beside_read_only_data(tmp_path):
    folder = shutil.copytree(GOLDEN, tmp_path / "data")
    before = sorted(folder.rglob("*"))
    for path in (*before, folder):
        path.chmod(0o555)
    assert len(build_dataset(megatron([1, folder / "web_u16"], seed=99))) == 100
    assert sorted(folder.rglob("*")) == before
    folder.chmod(0o755)


def test_a_cache_that_cannot_be_written_gives_way_to_the_users_then_the_temporary_folder(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    for users, expected in [("user", "user"), ("file/user", f"dragon_ms-{os.getuid()}")]:
        monkeypatch.setenv("DRAGON_CACHE_DIR", str(tmp_path / users))
        assert (
            Cache(tmp_path / "file" / "cache").entry("kind", 1, lambda folder: None).is_relative_to(tmp_path / expected)
        )
    assert "is read-only, so data is cached in" in caplog.text


def test_a_build_that_fails_or_was_killed_leaves_no_entry(tmp_path):
    def fill_the_disk(folder):
        (folder / "half").touch()
        raise OSError(28, "No space left on device")

    cache = Cache(tmp_path)
    with pytest.raises(DataError, match=r"Cannot write the data cache .*No space left"):
        cache.entry("kind", 1, fill_the_disk)
    assert not any(path.is_dir() for path in (tmp_path / "kind").iterdir())

    entry = cache.entry("kind", 1, lambda folder: (folder / "half").touch())
    entry.rename(entry.with_name(f".{entry.name}.0a1b2c3d.partial"))
    cache.entry("kind", 1, lambda folder: (folder / "whole").touch())
    assert (entry / "whole").exists() and not list(tmp_path.rglob("half"))


@pytest.mark.parametrize("damage", [lambda file: os.truncate(file, 200), os.remove])
def test_a_damaged_entry_is_built_again(damage, tmp_path):
    cache = Cache(tmp_path)
    cache.arrays("kind", 1, lambda: {"a": np.arange(100), "b": np.arange(3)})
    damage(next(tmp_path.rglob("a.npy")))
    assert cache.arrays("kind", 1, lambda: {"a": np.arange(100), "b": np.arange(3)})["a"].sum() == 4950
