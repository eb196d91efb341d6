"""What a run validates on: how much, and never its training data."""

import numpy as np
import pytest

from dragon_ms.errors import DataError
from tests.data.corpora import as_text, megatron, opened, prose, text, write_corpus

UNSET = (None, None, None)
OVERLAP = "validation data overlaps the training data"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "texts").mkdir()
    for seed, name in enumerate(["texts/a.txt", "texts/b.txt", "other.txt"]):
        (tmp_path / name).write_text(prose(400, seed), "utf-8")
    write_corpus("c", np.array_split(np.arange(20_000), 100))


def scored(data):
    return np.concatenate([batch["labels"][batch["loss_mask"] > 0] for batch in data.valid.batches()])


def with_eval(train, valid, **keys):
    return opened(train, vocab_size=20_000, eval_dataset={"data_loader": valid}, **keys)


def test_a_text_eval_dataset_is_scored_whole_and_once_unless_it_says_otherwise():
    whole = prose(400, 2).encode()
    assert len(whole) > 8192 and len(whole) % 8 != 1
    assert as_text(scored(with_eval(text("texts", train_split_ratio=0.5), text("other.txt")))).encode() == whole[1:]
    tail = scored(with_eval(text("texts"), text("other.txt", train_split_ratio=0.9)))
    assert bytes(tail.tolist()) == whole[int(0.9 * len(whole)) + 1 :]
    assert with_eval(text("texts"), text("other.txt", validation_tokens=80)).valid.tokens == 80


def test_local_validation_files_are_held_out_of_the_folder():
    data = opened(text("texts", validation_files="texts/b.txt"))
    assert data.identity["training tokens"] == len(prose(400, 0).encode())
    assert data.valid.samples.corpus_shares()[0].tokens == len(prose(400, 1).encode())


@pytest.mark.parametrize(("rows", "tokens"), [(4, 8192), (256, 8192), (300, 9600)])
def test_the_default_amount_grows_with_the_global_batch(rows, tokens):
    for loader in (megatron(["c"], UNSET, split="1, 1"), text("texts", train_split_ratio=0.5)):
        assert opened(loader, batch_size=rows, vocab_size=20_000).valid.tokens == tokens


def test_by_default_no_validation_token_is_scored_twice_and_small_corpora_are_no_obstacle():
    write_corpus("tiny", [np.full(5, 0)] * 50)
    write_corpus("one", [np.full(99, 1)])
    labels = scored(opened(megatron([1, "c", 1, "tiny", 1, "one"], UNSET, split="98, 2"), vocab_size=20_000))
    assert np.count_nonzero(labels == 0) == 4 and len(set(labels[labels > 0])) == len(labels) - 4 == 392


@pytest.mark.parametrize(
    ("train", "valid"),
    [
        (megatron(["c"]), megatron(["c"], split="98, 2")),
        (megatron(["c"], split="99, 1"), megatron(["./c.bin"], split="98, 2")),
        (megatron(["c"], split="9, 1"), megatron(["c"])),
        (text("other.txt"), text("other.txt")),
        (text("other.txt"), text("other.txt", train_split_ratio=0.8)),
        (text("texts"), text("texts/a.txt")),
        (text("texts"), text("texts/b.txt")),
        (text("texts/a.txt"), text("texts")),
    ],
)
def test_an_eval_dataset_that_is_trained_on_is_refused(train, valid):
    with pytest.raises(DataError, match=OVERLAP):
        with_eval(train, valid)
    assert with_eval(train, valid, do_eval=False).train


def test_other_ways_to_validate_on_training_data_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("dragon_ms.data.overlap._TOKENS_AT_ONCE", 1000)
    write_corpus("part", [np.arange(15_000, 15_500)], "uint16")
    hub = {"type": "TextDataLoader", "source": "hugging_face", "repo_id": "texts", "format": "text"}
    (tmp_path / "copy.txt").write_bytes((tmp_path / "other.txt").read_bytes())
    for loader in [
        megatron([], train_data_path=["c"], valid_data_path=["c"]),
        megatron([], train_data_path=["c"], valid_data_path=["part"]),
        megatron(["c"], split="1, 1") | {"phase": "valid"},
        hub | {"train_files": "*.txt", "validation_files": "b.txt"},
        text("other.txt", validation_files="copy.txt"),
    ]:
        with pytest.raises(DataError, match=OVERLAP):
            opened(loader, vocab_size=20_000)


def test_parts_that_only_touch_and_shared_boilerplate_are_accepted(tmp_path):
    assert with_eval(megatron(["c"], split="98, 2"), megatron(["c"], split="98, 2")).valid
    assert with_eval(text("other.txt"), text("other.txt", train_split_ratio=0.9)).valid
    for name in ("texts/a.txt", "other.txt"):
        (tmp_path / name).write_text(prose(20, 7) + "Licensed as it is.\n" * 999 + prose(400, len(name)), "utf-8")
    assert with_eval(text("texts"), text("other.txt")).valid
