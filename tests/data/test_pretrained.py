"""Tokenizer folders against `transformers` itself, and Megatron's ways to name them."""

import json
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
import tokenizers

from dragon_ms.config import parse_config
from dragon_ms.config.tokenizer import TokenizerSettings
from dragon_ms.data import build_tokenizer, load_tokenizer
from dragon_ms.data.megatron.indexed import IndexedCorpus
from dragon_ms.data.tokenizers import SentencePieceTokenizer, SpecialIds, pretrained
from dragon_ms.data.vocabulary import is_copy_of
from dragon_ms.errors import DataError
from dragon_ms.train.setup.parent_model import resumed_tokenizer
from tests.data.corpora import prose, settings, text

TEXT = prose(200)
SAMPLE = "The old dragon<|stop|> sleeps 1234 <|endoftext|></s>options  under\n stone"


def write(folder, **files):
    for name, contents in files.items():
        (folder / f"{name}.json").write_text(json.dumps(contents))


def byte_level():
    library = tokenizers.ByteLevelBPETokenizer()
    words = "\noptions\nchars\nmerges\nmodel" * 99  # the keys of other kinds of file
    library.train_from_iterator([TEXT, words], 400, show_progress=False, special_tokens=["<|endoftext|>"])
    return library


def merges(folder):
    byte_level().save_model(str(folder))


def whole(folder):
    byte_level().save(str(folder / "tokenizer.json"))


def pieces(folder):
    options = {"vocab_size": 310, "model_type": "bpe", "byte_fallback": True, "minloglevel": 2}
    prefix, lines = str(folder / "tokenizer"), iter(TEXT.splitlines())
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_prefix=prefix, **options)


def word_pieces(folder):
    library = tokenizers.BertWordPieceTokenizer()
    library.train_from_iterator([TEXT], 100, show_progress=False)
    library.save_model(str(folder))


FAST = {"tokenizer_class": "PreTrainedTokenizerFast"}
FOLDERS = {
    "the class's defaults": (merges, {"config": {"model_type": "gpt2"}}),
    "another class's pattern": (merges, {"tokenizer_config": {"tokenizer_class": "Qwen2Tokenizer"}}),
    "a prefix space": (whole, {"tokenizer_config": {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}}),
    "the map": (whole, {"tokenizer_config": FAST, "special_tokens_map": {"eos_token": {"content": "<|stop|>"}}}),
    "split": (whole, {"tokenizer_config": FAST | {"eos_token": "<|endoftext|>", "split_special_tokens": True}}),
    "added tokens": (
        pieces,
        {
            "tokenizer_config": {"tokenizer_class": "LlamaTokenizer", "eos_token": "<|stop|>", "legacy": False},
            "added_tokens": {"<|stop|>": 310},
        },
    ),
    "word pieces": (word_pieces, {"tokenizer_config": {"tokenizer_class": "BertTokenizer", "do_lower_case": False}}),
}


@pytest.mark.parametrize("name", FOLDERS)
def test_a_folder_gives_what_transformers_gives(name, tmp_path):
    make, files = FOLDERS[name]
    make(tmp_path)
    write(tmp_path, **files)
    load_tokenizer(tmp_path).save(tmp_path / "saved")
    ours, theirs = (
        load_tokenizer(tmp_path / "saved"),
        pretrained._transformers().AutoTokenizer.from_pretrained(tmp_path),
    )
    assert ours.encode(SAMPLE).tolist() == theirs.encode(SAMPLE, add_special_tokens=False)
    roles = (theirs.bos_token_id, theirs.eos_token_id, theirs.pad_token_id, theirs.unk_token_id)
    assert (ours.special_ids, ours.vocab_size) == (SpecialIds(*roles), len(theirs))


@pytest.mark.parametrize("name", ["another class's pattern", "added tokens"])
def test_a_folder_that_an_editor_has_saved_again_is_the_same(name, tmp_path):
    make, files = FOLDERS[name]
    make(tmp_path)
    write(tmp_path, **files)
    clean = load_tokenizer(tmp_path)
    for file in (*tmp_path.glob("*.json"), *tmp_path.glob("*.txt")):
        file.write_text(file.read_text("utf-8").strip(), "utf-8-sig", newline="\r\n")
    assert load_tokenizer(tmp_path).identity == clean.identity


@pytest.mark.parametrize("file", ["tokenizer_config", "special_tokens_map"])
def test_a_sentencepiece_model_gets_the_tokens_beside_it_and_no_code_is_run(file, tmp_path):
    pieces(tmp_path)
    bare = load_tokenizer(tmp_path)
    (tmp_path / "own.py").write_text("raise SystemExit")
    own_code = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    write(tmp_path, tokenizer_config=own_code, added_tokens={"<|user|>": 310, "<|stop|>": 311})
    write(tmp_path, **{file: {**(own_code if file == "tokenizer_config" else {}), "eos_token": "<|stop|>"}})
    load_tokenizer(tmp_path).save(tmp_path / "saved")
    for tokenizer in (load_tokenizer(tmp_path / "saved"), load_tokenizer(tmp_path / "tokenizer.model")):
        ids = tokenizer.encode("the<|user|>old<|stop|>")
        assert ids.tolist() == [*bare.encode("the"), 310, *bare.encode("old"), 311]
        assert (tokenizer.eos_id, tokenizer.vocab_size, tokenizer.decode(ids)) == (311, 312, "the<|user|>old")
        assert tokenizer.spells_like(bare)
    for ids in np.random.default_rng(0).choice([3, 300, 305, 309, 310, 311], size=(20, 12)):
        decoder = tokenizer.stream_decoder()
        assert "".join([*map(decoder.push, ids), decoder.flush()]) == tokenizer.decode(ids, stop_at_eos=False)


def test_what_was_stored_from_the_bare_file_still_goes_with_its_folder(tmp_path):
    pieces(tmp_path)
    stored, other = load_tokenizer(tmp_path), SentencePieceTokenizer.fit([TEXT], 310)
    write(tmp_path, **FOLDERS["added tokens"][1])
    asked = TokenizerSettings(vocab_path=tmp_path)
    assert is_copy_of(stored, asked) and stored.spells_like(build_tokenizer(asked))
    assert not is_copy_of(other, asked) and not other.spells_like(build_tokenizer(asked))
    assert not is_copy_of(stored, asked.replace(eos_id=9))
    assert build_tokenizer(asked.replace(type="sentencepiece")).eos_id == 310


def test_a_resumed_run_keeps_the_tokenizer_that_it_made_of_a_folder(tmp_path):
    pieces(tmp_path)
    (stored := load_tokenizer(tmp_path)).save(tmp_path / "run" / "tokenizer")
    write(tmp_path, **FOLDERS["added tokens"][1])
    job = {"output_dir": str(tmp_path / "run"), "tokenizer": {"vocab_path": str(tmp_path)}}
    config = parse_config(settings(text(tmp_path / "a.txt"), **job))
    assert resumed_tokenizer(config).identity == stored.identity
    SentencePieceTokenizer.fit([TEXT], 310).save(tmp_path / "run" / "tokenizer")
    assert resumed_tokenizer(config) is None


def test_a_hub_id_is_read_as_its_folder_and_a_mistyped_path_is_not_looked_up(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("snapshot").mkdir()
    merges(Path("snapshot"))
    asked = []
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **_: asked.append(name) or "snapshot")
    assert load_tokenizer("owner/name").identity == load_tokenizer("snapshot").identity
    for path in ("snapshot/typo", "tokenizer.json", "a/b/c", tmp_path / "absent"):
        with pytest.raises(DataError, match="There is no tokenizer at"):
            load_tokenizer(path)
    assert asked == ["owner/name"]


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        (b'{"a": 0}', "without its merges"),
        (b'{"model_type": "gpt2"}', "is a JSON file, but not a tokenizer"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\x02\0\0\0\0\0\0\0{}", "is a safetensors file"),
    ],
)
def test_a_whole_file_of_another_kind_is_not_called_damaged(contents, words, tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(contents)
    with pytest.raises(DataError, match=words) as caught:
        load_tokenizer(tmp_path)
    assert "damaged" not in str(caught.value).replace(str(tmp_path), "")


@pytest.fixture
def pasted(dragon, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.json").write_text(json.dumps({"text": TEXT}) + "\n")
    return lambda flags: dragon("preprocess", "--input", "*a.json", "--output-prefix", "out", *flags.split())


@pytest.mark.parametrize(
    "flags",
    [
        "--tokenizer-type GPT2BPETokenizer --vocab-file gpt2-vocab.json --merge-file gpt2-merges.txt --partitions 1",
        "--tokenizer-type HuggingFaceTokenizer --tokenizer-model gpt2-vocab.json --dataset-impl mmap --log-interval 9",
    ],
)
def test_megatrons_command_line_works(flags, pasted):
    library = byte_level()
    library.save_model(".", "gpt2")
    assert pasted(f"{flags} --append-eod --json-keys text").status == 0
    assert IndexedCorpus("out")[0].tolist() == [*library.encode(TEXT).ids, 0]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--tokenizer-type NullTokenizer --vocab-size 9", "--tokenizer pretokenized"),
        ("--tokenizer-type GPT2BPETokenizer", "needs its vocabulary"),
        ("--split-sentences", "remove it"),
        ("--add_eos_token True", "--append-eod"),
    ],
)
def test_what_cannot_be_followed_gets_our_spelling(flags, words, pasted):
    assert words in pasted(flags).err
