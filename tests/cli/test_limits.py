"""A model that cannot fit is refused with its size, and an access token stays out of the run folder."""

import json
import shutil
from pathlib import Path

import pytest

import dragon_ms
from dragon_ms.errors import ConfigError
from dragon_ms.model import capacity

REPOSITORY = Path(__file__).parents[2]
JOB = REPOSITORY / "configs/cpu/python_docs.yaml"
MODEL = "--model.model_config"


@pytest.fixture
def machine_of_8_gib(tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text(f"{8 * 2**30}\n")
    (tmp_path / "unlimited").write_text("max\n")
    monkeypatch.setattr(capacity, "_CONTAINER_LIMITS", [tmp_path / name for name in ("unlimited", "memory.max", "no")])
    monkeypatch.setattr(capacity.psutil, "virtual_memory", lambda: type("Memory", (), {"total": 2**40}))


@pytest.mark.parametrize(
    ("words", "size", "fix"),
    [
        # 3 matrices of 128 x 2^24, in 3 copies of 4 bytes.
        ([f"{MODEL}.latent_total", 2**24], "72.0 GiB for weights", "Lower latent_total"),
        # 2^20 rows of 128 tokens, with 3 x 128 + 2,048 values of 2 bytes.
        (["--batch_size", 2**20], "608.0 GiB for activations", "Lower batch_size"),
    ],
)
def test_a_job_too_large_for_the_machine_is_refused(dragon, tmp_path, machine_of_8_gib, words, size, fix):
    status, _, err = dragon("train", "--config", JOB, "--output_dir", tmp_path / "run", *words)
    assert status == 2
    assert [part for part in (size, fix, "this machine has 8.0 GiB") if part not in err] == []


def test_a_model_too_large_to_run_is_refused(dragon, tmp_path, machine_of_8_gib):
    with pytest.raises(ConfigError, match=r"needs at least 16\.0 GiB"):
        dragon_ms.build_model({"n_layer": 1, "n_embd": 256, "latent_total": 2**22})
    export = shutil.copytree(REPOSITORY / "tests/checkpoint/format_1/export", tmp_path / "export")
    record = json.loads((export / "model.json").read_text())
    record["model"]["n_layer"] = 10**12  # the layers share their weights, so the file still fits
    (export / "model.json").write_text(json.dumps(record))
    status, _, err = dragon("generate", export, "--prompt", "a")
    assert (status, "n_layer" in err and "4096" in err) == (2, True)


def test_no_access_token_reaches_a_run_folder(dragon, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_from_the_environment")
    tiny = "{n_layer: 1, n_embd: 8, n_head: 2, latent_total: 32, seq_length: 8}"
    status, out, err = dragon(
        *("train", "--config", JOB, "--output_dir", tmp_path, "--max_steps", 1, "--do_eval", "False", MODEL, tiny),
        *("--train_dataset.data_loader.token", "hf_from_the_settings", "--generation.sample_after_training", "False"),
    )
    files = [file for file in tmp_path.rglob("*") if file.is_file()]
    assert status == 0, err
    assert {"config.yaml", "config.json", "meta.json"} <= {file.name for file in files}
    assert [file for file in files if b"hf_from" in file.read_bytes()] == []
    assert "hf_from" not in out + err
