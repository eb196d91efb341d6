"""Damage to a record, a tokenizer or an export."""

import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from dragon_ms.checkpoint import CheckpointStore, Shard, open_checkpoint, open_model, write_export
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


@pytest.mark.parametrize("target", ["export", "checkpoint"])
def test_a_broken_tokenizer_without_a_checksum_is_not_copied(dragon, tmp_path, target):
    copy = shutil.copytree(FORMAT_1 / "export", tmp_path / "export")
    (copy / "tokenizer/dragon_tokenizer.json").write_text("{")
    status, _, err = dragon("convert", copy, tmp_path / "new", "--to", target)
    assert (status, list(tmp_path.iterdir())) == (2, [copy])
    assert "dragon_tokenizer.json is damaged" in err


def remove_key(file, key):
    file.write_text(json.dumps({name: value for name, value in json.loads(file.read_text()).items() if name != key}))


@pytest.mark.parametrize("key", ["contents_crc32", "tokenizer_files"])
def test_a_checkpoint_needs_its_checksums(tmp_path, key):
    copy = shutil.copytree(FORMAT_1 / "step_00000007", tmp_path / "step_00000007")
    remove_key(copy / "meta.json", key)
    with pytest.raises(CheckpointError, match=f"is damaged: {key}"):
        open_checkpoint(copy)


@pytest.mark.parametrize("file", ["tokenizer/dragon_tokenizer.json", "model.safetensors"])
def test_a_changed_byte_of_an_export_is_noticed_unless_it_is_meant(tmp_path, file):
    write_export(open_model(FORMAT_1 / "export"), export := tmp_path / "export")
    (export / file).write_bytes((export / file).read_bytes()[:-1] + b" ")
    with pytest.raises(CheckpointError, match=f"{file} is damaged.*remove checksums from model.json"):
        open_model(export)
    remove_key(export / "model.json", "checksums")
    assert open_model(export).step == 7


def test_an_export_that_has_lost_its_tokenizer_does_not_speak_in_ids(tmp_path):
    write_export(open_model(FORMAT_1 / "export"), export := tmp_path / "export")
    shutil.rmtree(export / "tokenizer")
    with pytest.raises(CheckpointError, match=r"dragon_tokenizer\.json is missing"):
        open_model(export)


@pytest.mark.parametrize(("version", "is_read"), [("1.13.1", False), ("2.5.1+cpu", False), ("2.10.0", True)])
def test_a_pytorch_whose_safe_loader_can_be_bypassed_reads_nothing(dragon, tmp_path, monkeypatch, version, is_read):
    calls = []
    torch = SimpleNamespace(__version__=version, load=lambda path, **options: calls.append(path))
    monkeypatch.setitem(sys.modules, "torch", torch)
    (tmp_path / "model.pt").touch()
    err = dragon("convert", tmp_path / "model.pt", tmp_path / "new", "--from", "pathway").err
    assert (bool(calls), "torch>=2.6" not in err) == (is_read, is_read)
