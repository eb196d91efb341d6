"""Options that some inputs leave without effect, and inputs at the edge of what can be read."""

import base64
import io
import json

import pyarrow
import pyarrow.parquet
import pytest
import yaml

from dragon_ms.config import dump_config, parse_config
from dragon_ms.config.credentials import without_credentials
from dragon_ms.config.data import TextDataLoader
from dragon_ms.data import load_tokenizer, open_data
from dragon_ms.data.cache import Cache
from dragon_ms.data.indexed import IndexedCorpus
from dragon_ms.data.sources import open_source
from dragon_ms.errors import DataError
from tests.data.corpora import as_text, megatron, opened, prose, settings, text, write_corpus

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


def test_a_run_that_began_on_records_as_stored_resumes_on_them():
    before = opened(text("a.jsonl", format="jsonl"))
    config = parse_config(settings(text("a.jsonl", format="jsonl", normalize_newlines=True)))
    fresh = open_data(config)
    assert 13 in before.train.batch(1)["input_ids"] and 13 not in fresh.train.batch(1)["input_ids"]
    for run in (before, fresh):
        assert open_data(config, saved_identity=run.identity).identity == run.identity


def test_flags_that_the_format_ignores_are_named(preprocess, tmp_path, caplog):
    (tmp_path / "a.txt").write_text("1 2 three 4 five")
    preprocess("a.jsonl", "--json-keys", "text")
    preprocess("a.txt", "--documents", "lines")
    assert caplog.messages == []
    preprocess("a.jsonl", "--documents", "lines")
    preprocess("a.txt", "--json-keys", "body")
    assert [message.split()[0] for message in caplog.messages] == ["--documents", "--json-keys"]


def test_items_that_are_no_ids_are_dropped_with_one_warning(preprocess, tmp_path, caplog):
    (tmp_path / "a.txt").write_text("1 2 three 4 five")
    preprocess("a.txt", "--tokenizer", "pretokenized", "--vocab-size", 5)
    assert IndexedCorpus("out")[0].tolist() == [1, 2, 4]
    assert [message.split()[0] for message in caplog.messages] == ["'three'"]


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


@pytest.mark.parametrize(
    ("eod", "resets", "warns"), [(9, True, False), (10, True, True), (10, False, False)], ids=["in", "out", "idle"]
)
def test_an_eod_that_no_document_can_hold_is_warned_of(caplog, eod, resets, warns):
    opened(megatron([write_corpus("c", [list(range(10))])], eod=eod, reset_attention_mask=resets), vocab_size=10)
    assert ("outside the vocabulary of 10 ids" in caplog.text) == warns


def test_an_index_larger_than_the_machine_is_refused_with_its_size():
    # 4 bytes for each of 10**15 + 1 epochs, and three int64 for each sample.
    with pytest.raises(DataError, match="needs at least 28,000,000,000,000,004 bytes"):
        opened(megatron([write_corpus("c", [list(range(8))])], sizes=(10**15, 0, 0)), vocab_size=10)


def test_a_hub_sources_cache_key_is_the_one_that_stored_runs_rely_on():
    settings = TextDataLoader(source="hugging_face", repo_id="o/d", auto_discover_train_files=True)
    assert open_source(settings, Cache()).contents_key == ["o/d", None, None, ()]


def test_shortened_urls_stay_apart_and_harmless_parameters_stay():
    first, second = (without_credentials(f"https://host.invalid/get?key={name}") for name in ("hamlet", "tempest"))
    assert first != second and "hamlet" not in first and without_credentials(first) == first
    assert without_credentials(url := "https://host.invalid/get?author=will&encode=utf8") == url


def test_credentials_in_a_url_reach_the_server_and_no_file(monkeypatch, tmp_path):
    requests = []

    def urlopen(request, timeout):
        requests.append((request.full_url, request.get_header("Authorization")))
        if "gone" in request.full_url:
            raise OSError("not found")
        return io.BytesIO(prose(20).encode())

    monkeypatch.setattr("urllib.request.urlopen", urlopen)
    url = "https://me:SECRET@host.invalid/a.txt?raw=1&access_token=SECRET"
    loader = {"type": "TextDataLoader", "source": "shakespeare", "url": url, "cache_dir": "cache"}
    config = parse_config(parse_config(settings(loader)).replace(seed=1).to_mapping(stated_only=True))
    identity, stored = open_data(config).identity, dump_config(config)
    assert "url: https://host.invalid/a.txt?raw=1#" in stored and "SECRET" not in stored
    assert open_data(parse_config(yaml.safe_load(stored))).identity == identity
    assert requests == [(url.replace("me:SECRET@", ""), f"Basic {base64.b64encode(b'me:SECRET').decode()}")]
    with pytest.raises(DataError, match=r"download https://host\.invalid/gone\.txt\?raw=1#\w{4}: not found"):
        opened(loader | {"url": url.replace("a.txt", "gone.txt")})
