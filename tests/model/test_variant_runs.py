"""Each variant trains, resumes bit for bit, and survives an export."""

import shutil

import numpy as np
import pytest

import dragon_ms
from dragon_ms.checkpoint import open_checkpoint
from dragon_ms.config import parse_config
from dragon_ms.model.weights import initial_weights
from dragon_ms.run_folder.metrics import read_metrics
from tests.model.cases import TINY, VARIANTS, on
from tests.tiers import rare, slow

TEXT = "".join(f"{number % 7} and 1 make {number % 7 + 1}.\n" for number in range(60))
RUNS = VARIANTS | {"trigger": {"summary_memory": on(chunk_tokens=3, last_layers=1, write_trigger_text="and")}}
STEPS = 4


def train(folder, keys):
    """The state is carried from step to step, and 7 tokens leave windows open, so a checkpoint must hold it all."""
    model = {**TINY, **keys, "vocab_size": None, "seq_length": 7, "dropout": 0.1}
    job = {
        "output_dir": str(folder),
        "resume_training": True,
        "do_eval": False,
        "model": {"model_config": model},
        "train_dataset": {"data_loader": {"type": "TextDataLoader", "path": str(folder.parent / "corpus.txt")}},
        "runner_config": {"batch_size": 2, "max_steps": STEPS},
        "callbacks": [{"type": "CheckpointMonitor", "save_checkpoint_steps": STEPS // 2}],
        "training": {"tbptt_chunk_size": 7, "tbptt_persist_across_steps": True, "min_logical_block_size": 70},
        "optimizer": {"learning_rate": 0.05},
        "generation": {"sample_after_training": False},
    }
    dragon_ms.train(parse_config(job))
    checkpoint = open_checkpoint(folder)
    return [record["loss"] for record in read_metrics(folder)], {
        name: checkpoint.read(name) for name in checkpoint.tensors
    }


def check_run(name, folder, dragon):
    (folder / "corpus.txt").write_text(TEXT)
    losses, tensors = train(folder / "whole", RUNS[name])
    shutil.rmtree(shutil.copytree(folder / "whole", folder / "resumed") / f"checkpoint/step_{STEPS:08}")
    np.testing.assert_equal(train(folder / "resumed", RUNS[name]), (losses, tensors))
    assert losses[-1] < losses[0] - 0.3

    assert dragon("convert", folder / "whole", folder / "export").status == 0
    trained, exported = (dragon_ms.load(folder / source) for source in ("whole", "export"))
    assert exported.settings.variants == trained.settings.variants != {}
    ids = np.array([list(b"3 and 1 m")])
    np.testing.assert_array_equal(exported(ids)[0].asnumpy(), trained(ids)[0].asnumpy())
    first = initial_weights(trained.settings, 0)
    assert [weight for weight in first if np.array_equal(first[weight], tensors[weight])] == []
    return trained.settings


@pytest.mark.parametrize(
    "name", ["trigger", slow("mhc_static"), *(rare(name) for name in RUNS if name not in ("trigger", "mhc_static"))]
)
def test_train_resume_and_export(name, tmp_path, dragon):
    """In graph mode: the last bits of eager gradients differ from run to run."""
    settings = check_run(name, tmp_path, dragon)
    assert settings.summary_memory.write_trigger_token_ids == (tuple(b"and") if name == "trigger" else None)
