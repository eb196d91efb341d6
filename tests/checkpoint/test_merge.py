"""`dragon merge`, and the lineage that it rests on."""

import json

import numpy as np
import pytest

import dragon_ms
from dragon_ms.checkpoint import CheckpointStore, open_model
from dragon_ms.checkpoint.lineage import run_lineage
from dragon_ms.checkpoint.merge import merge_models
from dragon_ms.data import ByteTokenizer, PretokenizedTokenizer
from dragon_ms.errors import CheckpointError
from tests.checkpoint.helpers import SETTINGS, assert_same, training_state
from tests.tiers import rare, slow

BYTES = ByteTokenizer()
FANOUT = {"type": "geometric", "min_latent_total": 16}


@pytest.fixture
def trained(tmp_path, monkeypatch):
    """Makes the folder `name` a run of these settings, as if it had been fine-tuned from `parent`."""
    monkeypatch.chdir(tmp_path)

    def save(name, parent=None, settings=SETTINGS, tokenizer=BYTES, **transfer):
        tensors = training_state(settings, seed=sum(name.encode()))
        lineage = run_lineage({"data": name, "init_transfer": transfer}, None, parent and open_model(parent))
        tokenizer.save(tmp_path / name / "tokenizer")
        CheckpointStore(name).save(7, tensors, {"model": settings.to_mapping(), "lineage": lineage})
        return tensors

    return save


def test_neurons_are_joined_head_by_head_and_the_rest_is_averaged(dragon, trained):
    trained("parent")
    a, b = trained("a", "parent"), trained("b", "parent", SETTINGS.replace(dropout=0.3, seq_length=8))
    assert dragon("merge", "a", "b", "both").out.startswith("Wrote both: 32 + 32 neurons")
    merged = open_model("both")
    assert merged.settings == SETTINGS.replace(latent_total=64)
    for name, axis, scale in [("encoder", 2, 0.5**0.5), ("decoder", 1, 0.5**0.5), ("encoder_v", 2, 1)]:
        np.testing.assert_allclose(merged.read(name), np.concatenate([a[name], b[name]], axis) * scale, rtol=1e-6)
    assert_same(merged.read("rope_frequencies"), np.tile(a["rope_frequencies"], 2))
    for name in ("embed", "lm_head", "norm.gamma"):
        assert_same(merged.read(name), (a[name] + b[name]) / 2)


def test_a_merge_of_merges_is_one_merge_of_all(dragon, trained):
    settings = SETTINGS.replace(relu_threshold=0.05)
    for name, parent in [("parent", None), ("a", "parent"), ("b", "a"), ("c", "parent")]:
        trained(name, parent, settings)
    for words in ("a b ab", "ab c stepwise", "a b c at_once"):
        assert dragon("merge", *words.split()).status == 0
    for name, weight in open_model("at_once").weights.items():
        np.testing.assert_allclose(open_model("stepwise").weights[name], weight, atol=1e-7)


OTHER_MODELS = {
    "derf and a threshold": {"rotary_embedding": "alibi", "normalization": {"kind": "derf"}, "relu_threshold": 0.01},
    "estimated thresholds": {"initialization": {"firing_targets": {"kind": "gaussian_estimate", "y_target": 0.4}}},
    "pope": {"rotary_embedding": "pope"},
    "rwkv8": {"sequence_kernel": "rwkv8_state_space"},
    "mamba": {"sequence_kernel": "mamba1_selective_scan"},
    "recurrence": {"y_neuron_recurrence": {"enabled": True, "chunk_tokens": 12, "state_rms_cap": 1e-4}},
}


@pytest.mark.parametrize(
    "changes",
    [
        pytest.param({}, id="rope"),
        *((slow if name == "mamba" else rare)(changes, id=name) for name, changes in OTHER_MODELS.items()),
    ],
)
def test_a_model_merged_with_itself_gives_the_same_logits(dragon, trained, changes):
    trained("a", settings=SETTINGS.replace(**changes))
    assert dragon("merge", "a", "a", "a", "thrice").status == 0
    ids = np.random.default_rng(0).integers(259, size=(2, 24))
    alone, merged = (dragon_ms.load(path)(ids)[0].asnumpy() for path in ("a", "thrice"))
    np.testing.assert_allclose(merged, alone, atol=1e-5 * np.abs(alone).max())


def test_lineage_survives_every_conversion(dragon, trained):
    trained("parent")
    dragon("convert", "parent", "export", "--dtype", "bf16")
    dragon("convert", "export", "step", "--to", "checkpoint")
    trained("a", "parent")
    trained("b", "step")
    assert open_model("step").lineage == open_model("parent").lineage
    assert dragon("merge", "a", "b", "both").status == 0
    parent, merge = json.loads(dragon("inspect", "both", "--json").out)["lineage"]
    assert parent == {"run": open_model("parent").lineage[0].run, "step": 7}
    assert merge["merged"] == [str(open_model(name).lineage[1]) for name in "ab"]


def test_models_without_a_common_parent_are_refused_unless_vouched_for(dragon, trained, tmp_path):
    trained("a")
    trained("b")
    status, _, err = dragon("merge", "a", "b", "both")
    assert (status, (tmp_path / "both").exists()) == (2, False)
    assert "no common parent" in err
    assert str(open_model("b").lineage[0]) in err
    assert dragon("merge", "a", "b", "both", "--allow_unrelated").status == 0


@pytest.mark.parametrize(
    ("other", "words", "message"),
    [
        ({"settings": SETTINGS.replace(n_layer=3)}, "a b new", "n_layer is 2 and 3"),
        ({"settings": SETTINGS.replace(relu_threshold=0.1)}, "a b new", "thresholds or"),
        ({"settings": SETTINGS.replace(latent_fanout_schedule=FANOUT)}, "b b new", "first model's neurons only"),
        ({"settings": SETTINGS.replace(rotary_embedding="pope", normalization={"kind": "derf"})}, "b b new", "pope"),
        ({"tokenizer": PretokenizedTokenizer(259)}, "a b new", "tokenizers differ"),
        ({}, "a b", "two models or more"),
        ({}, "a a b", "already exists"),
    ],
)
def test_what_cannot_be_merged_is_named(dragon, trained, tmp_path, other, words, message):
    trained("a")
    trained("b", "a", **other)
    before = sorted(tmp_path.rglob("*"))
    status, _, err = dragon("merge", *words.split())
    assert (status, sorted(tmp_path.rglob("*"))) == (2, before)
    assert message in err


def test_the_function_refuses_other_tokenizers_as_the_command_does(trained, tmp_path):
    trained("a")
    trained("b", "a", tokenizer=PretokenizedTokenizer(259))
    with pytest.raises(CheckpointError, match="tokenizers differ"):
        merge_models([open_model("a"), open_model("b")], tmp_path / "new")


@pytest.mark.parametrize("key", ["fresh_vocabulary", "preserve_interface_output_head"])
def test_a_fine_tune_with_new_ends_is_an_origin(trained, tmp_path, key):
    trained("parent")
    for name in "ab":
        trained(name, "parent", **{key: True})
        trained(f"{name}_child", name)
    trained("a_twin", "a")
    for names in (("a", "b"), ("a", "parent"), ("a_child", "b_child")):
        with pytest.raises(CheckpointError, match="no common parent"):
            merge_models(list(map(open_model, names)), tmp_path / "new")
    merged = merge_models([open_model("a_child"), open_model("a_twin")], tmp_path / "new")
    assert merged.lineage[0] == open_model("a").lineage[0]


@pytest.mark.slow
def test_two_fine_tunes_merge_into_a_model_that_trains_and_generates(dragon, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job.yaml").write_text(
        "runner_config: {batch_size: 2, max_steps: 2}\ndo_eval: false\n"
        "train_dataset: {data_loader: {type: TextDataLoader, source: local_text, path: text.txt}}"
    )
    (tmp_path / "text.txt").write_text("the quick brown fox " * 200)

    def train(folder, *words):
        status, _, err = dragon("train", "--config", "job.yaml", "--output_dir", folder, *words)
        assert status == 0, err
        return open_model(folder).lineage

    sizes = "{n_layer: 1, n_embd: 8, n_head: 2, latent_total: 32, seq_length: 8}"
    (parent,) = train("parent", "--model.model_config", sizes)
    a = train("a", "--load_checkpoint", "parent", "--seed", 1)
    train("b", "--load_checkpoint", "parent", "--seed", 2)
    resumed = train("a", "--load_checkpoint", "parent", "--seed", 1, "--resume_training", "--max_steps", 3)
    assert [(entry.run, entry.step) for entry in resumed] == [(parent.run, 2), (a[1].run, 3)]
    assert dragon("merge", "a", "b", "both").status == 0
    assert train("again", "--load_checkpoint", "both")[:2] == open_model("both").lineage
    assert open_model("again").settings.latent_total == 64
    assert dragon("generate", "both", "--prompt", "the", "--max_tokens", 3).out.startswith("the")
