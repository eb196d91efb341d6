"""A corpus brings its tokenizer and its `eod`, and settings that contradict it are refused."""

import numpy as np
import pytest

from dragon_ms.config import parse_config
from dragon_ms.data import PretokenizedTokenizer, open_data
from dragon_ms.errors import DataError
from tests.data.corpora import megatron, opened, prose, settings, write_corpus


@pytest.fixture(autouse=True)
def preprocess(dragon, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_text(prose(50), "utf-8")

    def run(*flags, prefix="c"):
        outcome = dragon("preprocess", "--input", "a.txt", "--documents", "lines", "--output-prefix", prefix, *flags)
        assert outcome.status == 0, outcome.err

    return run


def ids_before_resets(data):
    batch = data.train.samples.take(np.arange(100))
    return set(batch["input_ids"][:, :-1][batch["resets"][:, 1:] == 1].tolist())


@pytest.mark.parametrize(("flags", "eod"), [(["--append-eod"], 257), (["--eod-id", 0], 0)])
@pytest.mark.parametrize("switch", ["reset_attention_mask", "create_compressed_eod_mask"])
def test_a_corpus_brings_its_tokenizer_vocabulary_size_and_eod(preprocess, flags, eod, switch):
    preprocess(*flags)
    data = opened(megatron(["c"], **{switch: True}))
    assert (data.tokenizer.kind, data.vocab_size, ids_before_resets(data)) == ("byte", 259, {eod})
    padded = opened(megatron(["c"]), vocab_size=512)
    assert (padded.tokenizer.kind, padded.vocab_size) == ("byte", 512)


@pytest.mark.parametrize("switch", ["eod_mask_loss", "reset_position_ids", "reset_attention_mask"])
@pytest.mark.parametrize(
    ("flags", "eod", "advice"),
    [
        (["--append-eod"], 1, "Set eod to 257"),
        (["--append-eod"], 32, "Set eod to 257"),
        (["--eod-id", 0], 257, "Set eod to 0"),
        ([], None, "Preprocess them with --append-eod"),
        ([], 32, "Preprocess them with --append-eod"),
        ([], 999, "Preprocess them with --append-eod"),
    ],
)
def test_an_eod_that_ends_no_document_is_refused(preprocess, flags, eod, advice, switch):
    preprocess(*flags)
    with pytest.raises(DataError, match=f"{switch} cannot find the documents.*{advice}"):
        opened(megatron(["c"], eod=eod, **{switch: True}))


def test_every_corpus_of_a_blend_needs_the_marker(preprocess):
    preprocess("--append-eod"), preprocess(prefix="bare")
    with pytest.raises(DataError, match="does not end the documents of bare"):
        opened(megatron(["c", "bare"], eod_mask_loss=True))


def test_among_bare_ids_a_marker_ends_documents_or_lies_inside_packed_ones():
    def resets(documents):
        return opened(megatron([write_corpus("ids", documents)], eod=1, reset_attention_mask=True), vocab_size=9)

    assert ids_before_resets(resets([[2, 1, 3, 4], [5, 6, 1, 7], [8, 1, 2]])) == {1}
    with pytest.raises(DataError, match="Set eod to 0"):
        resets([[2, 1, 3, 0], [5, 1, 0], [4, 0]])
    with pytest.raises(DataError, match="--append-eod"):
        resets([[2, 1, 3, 4], [5, 1, 6], [4, 7]])


def test_corpora_of_different_tokenizers_are_refused(preprocess, dragon):
    dragon("tokenizer", "--input", "a.txt", "--vocab-size", 280, "--output", "bpe")
    preprocess(), preprocess("--tokenizer", "bpe", prefix="d")
    with pytest.raises(DataError, match=r"d\.tokenizer .* differs from c\.tokenizer"):
        opened(megatron(["c", "d"]))
    with pytest.raises(DataError, match=r"differs from the run's tokenizer.*type: auto, vocab_path: d\.tokenizer"):
        opened(megatron(["d"]), tokenizer={"type": "byte"})


def test_a_stored_run_goes_on_with_the_bare_ids_and_the_eod_that_it_began_with(preprocess, caplog):
    preprocess("--append-eod")
    saved = opened(megatron(["c"], eod_mask_loss=True)).identity
    saved |= {"tokenizer": PretokenizedTokenizer(300).identity, "eod": 1}
    config = parse_config(settings(megatron(["c"], eod=1, eod_mask_loss=True), vocab_size=300))
    open_data(config, saved_identity=saved).check_resume(saved)
    assert "Set eod to 257" in caplog.text
