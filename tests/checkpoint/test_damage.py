"""Damage that leaves every file of tensors as it was saved."""

import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from dragon_ms.checkpoint import CheckpointStore, Shard, open_checkpoint
from dragon_ms.errors import CheckpointError
from tests.checkpoint.helpers import on_ranks

FORMAT_1 = Path(__file__).parent / "format_1"


def test_slices_that_have_changed_places_in_the_record_are_noticed(tmp_path):
    def save(world):
        half = Shard(np.full(2, world.rank, np.float32), (4,), (2 * world.rank,))
        return CheckpointStore(tmp_path, world=world).save(1, {"weight": half}, {})

    file = on_ranks(2, save)[0].result() / "meta.json"
    record = json.loads(file.read_text())
    file.write_text(json.dumps(record, indent=1))
    assert open_checkpoint(tmp_path).read("weight").tolist() == [0, 0, 1, 1]
    first, second = record["tensors"]["weight"]["pieces"]
    first["ranks"], second["ranks"] = second["ranks"], first["ranks"]
    file.write_text(json.dumps(record))
    with pytest.raises(CheckpointError, match="list of files and tensors has changed"):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize("source", ["step_00000007", "export"])
@pytest.mark.parametrize("target", ["export", "checkpoint"])
def test_a_broken_tokenizer_without_a_checksum_is_not_copied(dragon, tmp_path, source, target):
    copy = shutil.copytree(FORMAT_1 / source, tmp_path / source)
    (copy / "tokenizer/dragon_tokenizer.json").write_text("{")
    status, _, err = dragon("convert", copy, tmp_path / "new", "--to", target)
    assert (status, list(tmp_path.iterdir())) == (2, [copy])
    assert "dragon_tokenizer.json is damaged" in err


@pytest.mark.parametrize(("version", "is_read"), [("1.13.1", False), ("2.5.1+cpu", False), ("2.10.0", True)])
def test_a_pytorch_whose_safe_loader_can_be_bypassed_reads_nothing(dragon, tmp_path, monkeypatch, version, is_read):
    calls = []
    torch = SimpleNamespace(__version__=version, load=lambda path, **options: calls.append(path))
    monkeypatch.setitem(sys.modules, "torch", torch)
    (tmp_path / "model.pt").touch()
    err = dragon("convert", tmp_path / "model.pt", tmp_path / "new", "--from", "pathway").err
    assert (bool(calls), "torch>=2.6" not in err) == (is_read, is_read)
