import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub.constants
import huggingface_hub.utils
import pyarrow
import pyarrow.parquet
import pytest

from dragon_ms.config import dump_config, parse_config
from dragon_ms.data.hub import PRESETS
from dragon_ms.data.indexed import IndexedCorpus
from dragon_ms.errors import ConfigError, DataError
from tests.data.corpora import as_text, opened, settings

TOKEN = "hf_made_up_for_this_test"


def json_lines(*texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts)


class StandIn(BaseHTTPRequestHandler):
    """As much of the Hub as a download needs: the private dataset owner/poems, and one public file."""

    def do_GET(self):
        files, path = self.server.files, self.path.partition("?")[0]
        name = path.partition("/resolve/main/")[2]
        if path in ("/input.txt", "/cut.txt"):
            self.server.downloads.append(path)
            self.answer(200, b"To be, or not to be", {"Content-Length": 99} if path == "/cut.txt" else {})
        elif "/owner/poems/" not in path or self.headers["Authorization"] != f"Bearer {TOKEN}":
            self.answer(401, headers={"X-Error-Code": "RepoNotFound"})
        elif "/main" not in path:
            self.answer(404, headers={"X-Error-Code": "RevisionNotFound"})
        elif "/tree/" in path:
            self.answer(
                200, json.dumps([{"type": "file", "path": name, "size": 1, "oid": "0"} for name in files]).encode()
            )
        elif name in files:
            self.server.downloads += [name] * (self.command == "GET")
            body = files[name].encode()
            self.answer(200, body, {"ETag": hashlib.sha1(body).hexdigest(), "X-Repo-Commit": "a" * 40})
        else:
            self.answer(404, headers={"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_GET

    def answer(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), StandIn) as server, monkeypatch.context() as patch:
        server.files, server.downloads, server.url = {}, [], f"http://127.0.0.1:{server.server_port}"
        for name, value in {"HF_ENDPOINT": server.url, "HF_TOKEN": "hf_wrong", "no_proxy": "127.0.0.1"}.items():
            patch.setenv(name, value)
        patch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        huggingface_hub.utils.reset_sessions()
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()
    huggingface_hub.utils.reset_sessions()


@pytest.fixture
def loader(tmp_path):
    def keys(source="hugging_face", **others):
        return {"type": "TextDataLoader", "source": source, "cache_dir": str(tmp_path / "cache"), **others}

    return keys


def cached_documents(tmp_path):
    (tokens,) = (tmp_path / "cache" / "corpora").glob("*/corpus.bin")
    return list(IndexedCorpus(tokens))


def test_records_end_with_a_newline_and_the_download_is_kept(hub, loader, tmp_path):
    hub.files = {"train.jsonl": json_lines("first record", "", "second\n"), "test.jsonl": json_lines("held-out text")}
    keys = loader(repo_id="owner/poems", token=TOKEN, validation_files="test.jsonl")
    data = opened(keys)
    assert list(map(as_text, cached_documents(tmp_path))) == ["first record\n", "second\n", "held-out text\n"]
    assert as_text(data.valid.samples[0]["input_ids"]) == "held-out"
    assert data.train.samples.corpus_shares()[0].tokens == 20

    hub.files = {}
    assert opened(keys).fingerprint == data.fingerprint
    assert TOKEN not in dump_config(parse_config(settings(keys))) + json.dumps(data.identity)


def test_discovery_takes_train_files_and_max_records_spares_the_rest(hub, loader, tmp_path, monkeypatch):
    names = ["data/train-2.jsonl", "data/train-1.jsonl", "data/train-0.jsonl", "data/test.jsonl", "constraints.jsonl"]
    hub.files = {name: json_lines(f"{name} a", f"{name} b") for name in names}
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    opened(loader(repo_id="owner/poems", train_files=[], auto_discover_train_files=True, max_records=3))
    assert as_text(cached_documents(tmp_path)[-1]) == "data/train-1.jsonl a\n"
    assert hub.downloads == ["data/train-0.jsonl", "data/train-1.jsonl"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"token": None}, "owner/poems does not exist, or is private or gated"),
        ({"revision": "v9"}, "has no revision v9"),
        ({}, "has no file train.jsonl. It has: poems.csv"),
        ({"train_files": "*.jsonl"}, r"No file of owner/poems matches \*.jsonl"),
        ({"auto_discover_train_files": True}, "has no jsonl files to train on"),
        ({"repo_id": "./no/such/folder"}, "is neither a folder nor a name"),
        ({"train_files": "poems.csv", "format": "csv", "template": "{Poet}"}, "no key 'Poet'.* are 'Title'"),
    ],
)
def test_a_repository_that_cannot_serve_is_named(keys, message, hub, loader):
    hub.files = {"poems.csv": "Title\nOde"}
    with pytest.raises(DataError, match=message):
        opened(loader(**{"repo_id": "owner/poems", "token": TOKEN} | keys))


def test_without_a_network_the_way_out_is_named(hub, loader, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    huggingface_hub.utils.reset_sessions()
    for keys in ({}, {"auto_discover_train_files": True}):
        with pytest.raises(DataError, match="set repo_id to a folder"):
            opened(loader(repo_id="owner/poems", token=TOKEN, **keys))


def test_shakespeare_is_downloaded_once_and_never_kept_in_part(hub, loader):
    for _ in range(2):
        assert opened(loader("shakespeare", url=f"{hub.url}/input.txt")).train.samples.corpus_shares()[0].tokens == 17
        with pytest.raises(DataError, match=r"closed early\. Put the file at .*tinyshakespeare\.txt"):
            opened(loader("shakespeare", url=f"{hub.url}/cut.txt"))
    assert hub.downloads == ["/input.txt", "/cut.txt", "/cut.txt"]


WEBSCALE_FIELDS = ["pretrain_text", "domain", "persona", "question", "answer"]
PRESET_FILES = {
    "deep_math": ({"question": ["1+1?"], "final_answer": [2]}, "Question:\n1+1?\n\nAnswer:\n2\n"),
    "webscale_rl": (
        {name: [name[0]] for name in WEBSCALE_FIELDS},
        "Context:\np\n\nDomain: d\nPersona: p\nQuestion: q\nAnswer: a\n",
    ),
    "open_web_text_gpt2": ({"input_ids": [list(b"ids of GPT-2")]}, "ids of GPT-2"),
    "nemotron_climb_mix": ({"tokens": [list(b"ids of a mix")]}, "ids of a mix"),
    "tiny_chat": (("tinychat.txt", "Hello, there\n\nGood day\n"), "Hello, there\n"),
    "poetry_foundation": (("Poems.csv", ',Title,Poem\n0,Ode,"To a\ndragon"\n'), "Ode\n\nTo a\ndragon\n"),
}


@pytest.mark.parametrize("source", PRESETS)
def test_each_preset_reads_a_local_copy(source, loader, tmp_path):
    contents, expected = PRESET_FILES[source]
    (folder := tmp_path / "copy").mkdir()
    if isinstance(contents, dict):
        pyarrow.parquet.write_table(pyarrow.table(contents), folder / "part-0.parquet")
    else:
        (folder / contents[0]).write_text(contents[1])
    opened(loader(source, repo_id=str(folder)), vocab_size=300)
    assert as_text(cached_documents(tmp_path)[0]) == expected


def test_records_of_ids_need_a_pretokenized_vocabulary_that_holds_them(loader, tmp_path):
    (tmp_path / "train.jsonl").write_text(json.dumps({"ids": [1, 70000] * 9}))
    keys = loader(repo_id=str(tmp_path), sequence_field="ids")
    with pytest.raises(ConfigError, match="holds token ids, but the tokenizer is byte"):
        opened(keys, tokenizer={"type": "byte"})
    with pytest.raises(DataError, match=r"train\.jsonl, line 1: token id 70000 is outside the vocabulary of 65536"):
        opened(keys, vocab_size=65536)
    assert opened(keys, vocab_size=70001).train.batch(1)["labels"].max() == 70000


def test_an_override_may_list_validation_files_alone(loader, tmp_path):
    (tmp_path / "train.jsonl").write_text(json_lines("the training text"))
    (tmp_path / "valid.jsonl").write_text(json_lines("held-out"))
    override = loader(repo_id=str(tmp_path), train_files=[], validation_files=["valid.jsonl"])
    data = opened(loader(repo_id=str(tmp_path)), eval_dataset={"data_loader": override})
    assert as_text(data.valid.samples[0]["labels"]) == "eld-out\n"
