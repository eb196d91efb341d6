"""`dragon convert --grow`."""

import numpy as np
import pytest

import dragon_ms
from dragon_ms.checkpoint import CheckpointStore, open_model
from dragon_ms.config import parse_config
from dragon_ms.data import ByteTokenizer
from tests.checkpoint.helpers import SETTINGS
from tests.model.cases import gated, lively_weights, on
from tests.tiers import rare

IDS = np.random.default_rng(0).integers(259, size=(2, 24))


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def save(**changes):
        settings = SETTINGS.replace(**changes)
        ByteTokenizer().save(tmp_path / "small/tokenizer")
        CheckpointStore("small").save(7, lively_weights(settings), {"model": settings.to_mapping()})

    return save


@pytest.mark.parametrize(
    ("changes", "neurons"),
    [
        ({}, 40),
        (gated(), 88),
        ({"relu_threshold": 0.1, "normalization": {"kind": "derf"}}, 96),
        ({"rotary_embedding": "pope"}, 64),
        ({"sequence_kernel": "rwkv8_state_space"}, 64),
        rare({"sequence_kernel": "mamba1_selective_scan", "relu_threshold": 0.1}, 48),
    ],
    ids=["rope", "gated", "threshold", "pope", "rwkv8", "mamba"],
)
def test_the_logits_stay(changes, neurons, stored, dragon, eager):
    stored(**changes)
    assert f"grown to {neurons} neurons" in dragon("convert", "small", "large", "--grow", neurons).out
    small, large = map(dragon_ms.load, ("small", "large"))
    before = small(IDS)[0].asnumpy()
    assert large.settings.latent_total == neurons
    np.testing.assert_allclose(large(IDS)[0].asnumpy(), before, atol=1e-4 * np.abs(before).max())


def test_new_neurons_part_from_their_twins_where_a_self_merges_do_not(stored, dragon):
    stored(dropout=0)
    assert dragon("convert", "small", "grown", "--grow", 64).status == 0
    assert dragon("merge", "small", "small", "merged").status == 0

    def trained(name):
        job = {
            **{"load_checkpoint": name, "output_dir": f"{name}_run", "do_eval": False},
            "model": {"model_config": {"seq_length": 16}},
            "train_dataset": {"data_loader": {"type": "MockDataLoader"}},
            "runner_config": {"batch_size": 4, "max_steps": 5},
            "generation": {"sample_after_training": False},
        }
        return open_model(dragon_ms.train(parse_config(job)).checkpoint)

    grown, merged = trained("grown"), trained("merged")
    apart, together = (np.abs(np.subtract(*np.split(model.read("encoder"), 2, 2))).max(1) for model in (grown, merged))
    assert together.max() < 1e-5 and apart.min() > 1e-4
    assert np.abs(grown.read("decoder")[:, 16:]).max(2).min() > 1e-4


@pytest.mark.parametrize(
    ("changes", "words", "message"),
    [
        ({}, "2", "the new number of neurons in all, and the model has 32"),
        ({}, "44", "steps of 8 neurons; the next is 48"),
        ({"relu_threshold": 0.1}, "48", "steps of 32 neurons; the next is 64"),
        ({"quant": {"enable": True, "protocol": "bitnet_b158"}}, "64", "cannot grow: the new neurons would move"),
        ({"y_neuron_recurrence": on()}, "64", "cannot grow: under y_neuron_recurrence"),
        ({}, "64 --to checkpoint", "no optimizer state"),
    ],
)
def test_what_would_change_the_logits_is_refused(changes, words, message, stored, dragon, tmp_path):
    stored(**changes)
    status, _, error = dragon("convert", "small", "large", "--grow", *words.split())
    assert (status, message in error, (tmp_path / "large").exists()) == (2, True, False), error
