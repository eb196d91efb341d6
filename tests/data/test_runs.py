"""The data path under a real model and a real run."""

import json

import numpy as np
import pytest
import yaml

import dragon_ms
from dragon_ms.data import build_dataset, load_tokenizer
from dragon_ms.run_folder.metrics import read_metrics
from tests.data.corpora import megatron, prose, settings, write_corpus
from tests.eager import eager_mode

MODEL = {"n_layer": 2, "n_embd": 16, "n_head": 2, "latent_total": 32, "seq_length": 16}
MEMORIES = [
    "linear_attention",
    "rwkv8_state_space",
    "mamba1_selective_scan",
    "mamba2_state_space_duality",
    "mamba3_state_space_duality",
]


@pytest.mark.parametrize("memory", MEMORIES)
def test_reset_attention_mask_hides_the_document_before(memory, tmp_path):
    from mindspore import Tensor

    from dragon_ms.model.language_model import token_metadata

    def second_document(model, first, reset):
        prefix = write_corpus(tmp_path / "a", [np.array([*first, 0, *range(10, 22)])])
        batch = build_dataset(megatron([prefix], (1, 0, 0), seq_length=16, eod=0, reset_attention_mask=reset)).take([0])
        ids, positions, resets = (Tensor(batch[name]) for name in ("input_ids", "position_ids", "resets"))
        return model.hidden(token_metadata(ids, positions, resets, Tensor(np.int32([16])), None), None)[0].asnumpy()[
            0, 5:
        ]

    with eager_mode():
        model = dragon_ms.build_model({**MODEL, "sequence_kernel": memory, "mamba": {"headdim": 8}})
        kept, cleared = (
            np.abs(second_document(model, [1, 2, 3, 4], reset) - second_document(model, [5, 6, 7, 8], reset)).max()
            for reset in (False, True)
        )
    assert cleared < 1e-6 and kept > 1e-4


def test_a_run_on_a_blend_resumes_on_the_same_data_alone_and_carries_its_tokenizer(dragon, tmp_path, monkeypatch):
    def preprocess(name, seed):
        (tmp_path / f"{name}.txt").write_text(prose(100, seed), "utf-8")
        flags = ("--tokenizer", "bpe", "--documents", "lines", "--append-eod")
        assert dragon("preprocess", "--input", f"{name}.txt", "--output-prefix", name, *flags).status == 0

    def train(folder, steps):
        return dragon("train", "--config", "job.yaml", "--output_dir", folder, "--max_steps", steps, *resume)

    def steps_of(folder):
        return [(line["batch_hash"], line["loss"]) for line in read_metrics(tmp_path / folder) if "lr" in line]

    monkeypatch.chdir(tmp_path)
    (tmp_path / "all.txt").write_text(prose(200), "utf-8")
    dragon("tokenizer", "--input", "all.txt", "--vocab-size", 280, "--output", "bpe")
    preprocess("web", 1), preprocess("code", 2)
    job = settings(
        megatron([3, "web", 7, "code"], (40, 4, 0), seq_length=16, split="9, 1, 0", reset_attention_mask=True),
        model={"model_config": MODEL | {"n_layer": 1}},
        tokenizer={"vocab_path": "bpe"},
        lr_schedule={"type": "ConstantWarmUpLR", "learning_rate": 0.01, "warmup_steps": 0},
        generation={"sample_after_training": False},
        do_eval=False,
    )
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
    resume = ("--resume_training", "True")
    outcomes = [train("whole", 5), train("broken", 2), train("broken", 5)]
    assert [outcome.status for outcome in outcomes] == [0, 0, 0], outcomes
    assert steps_of("broken") == steps_of("whole") and len(set(steps_of("whole"))) == 5
    assert "30.0% of the samples" in outcomes[0].out + outcomes[0].err
    fingerprints = {json.loads(file.read_text())["data_fingerprint"] for file in tmp_path.glob("*/config.json")}
    assert len(fingerprints) == 1

    assert dragon("convert", "whole", "export").status == 0
    assert {load_tokenizer(folder).identity for folder in ("whole", "export")} == {load_tokenizer("bpe").identity}

    preprocess("code", 3)
    outcome = train("broken", 7)
    assert outcome.status == 2 and "has changed since the checkpoint" in outcome.err
    assert len(steps_of("broken")) == 5
