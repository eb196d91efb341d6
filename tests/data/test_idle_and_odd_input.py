"""Options that some inputs leave without effect, and inputs at the edge of what can be read."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from dragon_ms.data import load_tokenizer
from dragon_ms.data.megatron.indexed import IndexedCorpus
from tests.data.corpora import as_text, prose

RECORD = {"text": "a\r\nb\rc"}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.jsonl").write_text(f"{json.dumps(RECORD)}\n" * 9)


@pytest.fixture
def preprocess(dragon):
    return lambda file, *flags: dragon("preprocess", "--input", file, "--output-prefix", "out", *flags)


@pytest.mark.parametrize("file", ["a.jsonl", "a.json", "a.parquet"])
def test_line_ends_inside_records_are_normalised_on_request(preprocess, tmp_path, file):
    (tmp_path / "a.json").write_text(json.dumps([RECORD]))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([RECORD]), "a.parquet")
    for flags, expected in [((), "a\r\nb\rc"), (("--normalize-newlines",), "a\nb\nc")]:
        preprocess(file, *flags)
        assert as_text(IndexedCorpus("out")[0]) == expected


def test_a_flag_that_acts_on_no_input_is_refused(preprocess, tmp_path):
    (tmp_path / "a.txt").write_text("text")
    assert "--json-keys needs records" in preprocess("a.txt", "--json-keys", "body").err
    assert "--documents cuts plain text" in preprocess("a.jsonl", "--documents", "paragraphs").err
    assert not list(tmp_path.glob("out*"))
    assert preprocess("a.jsonl", "--input", "a.txt", "--documents", "paragraphs").status == 0


def test_an_item_that_is_no_id_is_refused(preprocess, tmp_path):
    (tmp_path / "a.txt").write_text("1 2\n3 three 4")
    flags = ("--tokenizer", "pretokenized", "--vocab-size", 5, "--documents", "lines")
    assert "a.txt, line 2: 'three' is not a token id" in preprocess("a.txt", *flags).err


@pytest.mark.parametrize(
    ("file", "content", "flags", "words"),
    [
        ("a.txt", "text", ("--encoding", "hex"), "no known encoding"),
        ("a.json", '[{"text": "a"},\n{"n": ' + "1" * 5000 + "}]", (), "line 2: broken JSON (a number is too long)"),
        ("a.json", '[{"n": ' + "[" * 100_000, (), "nested too deeply"),
        ("a.txt", "1" * 5000, ("--tokenizer", "pretokenized", "--vocab-size", 5), "too long to be a token id"),
    ],
    ids=["codec", "number", "depth", "id"],
)
def test_what_python_cannot_convert_is_named(preprocess, tmp_path, file, content, flags, words):
    (tmp_path / file).write_text(content)
    status, _, err = preprocess(file, *flags)
    assert (status, words in err) == (2, True)


def test_a_sentencepiece_model_loads_under_any_name(dragon, tmp_path):
    (tmp_path / "a.txt").write_text(prose(200), "utf-8")
    dragon("tokenizer", "--input", "a.txt", "--type", "sentencepiece", "--vocab-size", 300, "--output", "sp.json")
    assert str(load_tokenizer("sp.json")) == "sentencepiece, 300 ids"
