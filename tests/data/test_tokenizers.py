import json
import pickle

import numpy as np
import pytest
import sentencepiece
import tokenizers
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from dragon_ms.config.tokenizer import TokenizerSettings
from dragon_ms.data import load_tokenizer
from dragon_ms.data.tokenizers import (
    ByteTokenizer,
    CharTokenizer,
    HuggingFaceTokenizer,
    PretokenizedTokenizer,
    SentencePieceTokenizer,
    SpecialIds,
)
from dragon_ms.errors import ConfigError, DataError
from tests.data import corpora
from tests.data.corpora import megatron, opened, prose, text

AWKWARD = "  def f():\n\n\t    return '🐉  ﬁ ▁ <s> <|eos|>'  \r\n"
TEXT = prose(300)


def foreign_sentencepiece(folder):
    """A model with the library's defaults, which put a space before the text."""
    lines = iter(TEXT.splitlines())
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_prefix=str(folder / "foreign"), vocab_size=60, model_type="bpe", minloglevel=2
    )
    return folder / "foreign.model"


def foreign_hugging_face(folder):
    """As Llama's: a space before the text, and a BOS that the post-processor adds."""
    library = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    library.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    library.decoder = tokenizers.decoders.Metaspace()
    specials = ["<unk>", "<s>", "</s>", "<|im_end|>"]
    library.train_from_iterator([TEXT], tokenizers.trainers.BpeTrainer(special_tokens=specials, show_progress=False))
    library.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    library.enable_truncation(4)
    library.save(str(folder / "tokenizer.json"))
    library.no_truncation()
    return library


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("foreign")
    foreign_hugging_face(folder)
    return {
        "byte": ByteTokenizer(),
        "sentencepiece": SentencePieceTokenizer.fit([TEXT], 320),
        "unigram": SentencePieceTokenizer.fit([TEXT], 320, "unigram"),
        "bpe": HuggingFaceTokenizer.fit([TEXT], 300),
        "char": CharTokenizer.fit([TEXT]),
        "pretokenized": PretokenizedTokenizer(99, SpecialIds(eos_id=5)),
        "foreign sentencepiece": load_tokenizer(foreign_sentencepiece(folder)),
        "foreign json": load_tokenizer(folder),
    }


LOSSLESS = ["byte", "sentencepiece", "unigram", "bpe"]
EVERY = [*LOSSLESS, "char", "pretokenized", "foreign sentencepiece", "foreign json"]


def streamed(tokenizer, ids):
    decoder = tokenizer.stream_decoder()
    return [*map(decoder.push, ids), decoder.flush()]


@pytest.mark.parametrize("name", LOSSLESS)
def test_indentation_a_blank_line_and_an_emoji_come_back_unchanged(name, trained):
    tokenizer = trained[name]
    ids = tokenizer.encode(AWKWARD)
    assert tokenizer.decode(ids) == AWKWARD and tokenizer.count_bytes(ids) == len(AWKWARD.encode())
    pieces = streamed(tokenizer, ids)
    assert "".join(pieces) == AWKWARD and "🐉" in pieces and pieces[-1] == ""


@pytest.mark.parametrize("name", LOSSLESS)
@settings(max_examples=60)
@given(sample=st.text())
def test_any_text_comes_back_unchanged(name, trained, sample):
    assert trained[name].decode(trained[name].encode(sample)) == sample


@pytest.mark.parametrize("name", EVERY)
def test_streaming_any_ids_equals_decoding_at_once(name, trained):
    tokenizer = trained[name]
    for ids in np.random.default_rng(0).integers(tokenizer.vocab_size + 3, size=(40, 30)):
        assert "".join(streamed(tokenizer, ids)) == tokenizer.decode(ids, stop_at_eos=False)


@pytest.mark.parametrize("name", EVERY)
def test_a_saved_or_pickled_tokenizer_is_the_same(name, trained, tmp_path):
    tokenizer, sample = trained[name], "3 12" if name == "pretokenized" else "the dragon 12 sleeps"
    tokenizer.save(tmp_path / "run" / "tokenizer")
    for copy in (load_tokenizer(tmp_path / "run"), pickle.loads(pickle.dumps(tokenizer))):
        assert (copy.identity, copy.special_ids) == (tokenizer.identity, tokenizer.special_ids)
        assert copy.encode(sample).tolist() == tokenizer.encode(sample).tolist()


@pytest.mark.parametrize("name", [name for name in EVERY if name != "pretokenized"])
def test_a_text_cut_before_a_space_has_the_ids_of_the_whole(name, trained):
    tokenizer = trained[name]
    pieces = [*tokenizer.encode("the old dragon"), *tokenizer.encode_continuation(" sleeps under stone")]
    assert pieces == tokenizer.encode("the old dragon sleeps under stone").tolist()


@pytest.mark.parametrize("name", LOSSLESS)
def test_bytes_add_up_wherever_the_ids_are_cut(name, trained):
    sample = "the 龙 é🐉 \ufffd dragon"
    count, ids = trained[name].count_bytes, trained[name].encode(sample)
    assert {count(ids[:cut]) + count(ids[cut:]) for cut in range(len(ids))} == {len(sample.encode())}


@pytest.mark.parametrize(
    ("name", "sample", "unknown", "lost"),
    [
        *((name, AWKWARD, 0, 0) for name in LOSSLESS),
        ("char", "the жж\2", 2, 3),
        ("foreign json", "the жж <unk>", 2, 2),
        ("foreign sentencepiece", "the    old\ndragon", 0, 3),  # the newline comes back as a space
    ],
)
def test_what_a_tokenizer_loses_is_counted(name, sample, unknown, lost, trained):
    loss = trained[name].loss(sample, trained[name].encode(sample))
    assert (loss.unknown_tokens, loss.lost_characters, loss.characters) == (unknown, lost, len(sample))


def test_dropout_in_a_stored_vocabulary_is_off(trained, tmp_path):
    stored = json.loads(trained["bpe"].vocabulary())
    stored["model"]["dropout"] = 0.5
    (tmp_path / "tokenizer.json").write_text(json.dumps(stored))
    assert load_tokenizer(tmp_path).encode(TEXT).tolist() == trained["bpe"].encode(TEXT).tolist()


def test_training_twice_gives_one_vocabulary(trained):
    assert SentencePieceTokenizer.fit([TEXT], 320).identity == trained["sentencepiece"].identity
    assert HuggingFaceTokenizer.fit([TEXT], 300).identity == trained["bpe"].identity
    assert (trained["bpe"].vocab_size, trained["bpe"].special_ids) == (300, SpecialIds(297, 298, 299))
    assert len(trained["bpe"].encode(TEXT)) < len(TEXT) / 2


def test_bytes_have_their_specials_behind_them():
    assert (ByteTokenizer().vocab_size, ByteTokenizer().special_ids) == (259, SpecialIds(256, 257, 258))
    assert (ByteTokenizer(False).vocab_size, ByteTokenizer(False).eos_id) == (256, None)
    assert ByteTokenizer().decode([256, 104, 258, 255, 257, 105]) == "h\ufffd"
    assert ByteTokenizer().decode([104, 257, 105], stop_at_eos=False) == "hi"


def test_characters_are_numbered_as_they_first_appear():
    tokenizer = CharTokenizer.fit(["ba", "c🐉b"])
    assert tokenizer.encode("abc🐉z").tolist() == [5, 4, 6, 7, 3] and tokenizer.decode([5, 3]) == "a?"
    strict = CharTokenizer.fit(["ba"], include_unknown=False)
    assert strict.encode("ba").tolist() == [3, 4]
    with pytest.raises(DataError, match=r"'z' \(U\+007A\) is not in the char vocabulary"):
        strict.encode("baz")


def test_pretokenized_text_is_its_integers():
    assert PretokenizedTokenizer(99).encode("[1, 22]\n3,4").tolist() == [1, 22, 3, 4]
    for stray in ("x", "-4", "4.0"):
        with pytest.raises(DataError, match=f"'{stray}' is not a token id"):
            PretokenizedTokenizer(99).encode(f"1 {stray} 2")
    assert PretokenizedTokenizer(99, SpecialIds(unk_id=7)).encode("1 x").tolist() == [1, 7]
    assert PretokenizedTokenizer(99).decode([1, 22]) == "1 22"
    with pytest.raises(DataError, match="token id 99 is outside"):
        PretokenizedTokenizer(99).encode("99")


def test_foreign_files_give_their_own_librarys_ids(tmp_path):
    library, model = foreign_hugging_face(tmp_path), foreign_sentencepiece(tmp_path)
    processor = sentencepiece.SentencePieceProcessor(model_file=str(model))
    assert load_tokenizer(model).encode(TEXT).tolist() == processor.encode(TEXT)
    assert load_tokenizer(tmp_path).encode(TEXT).tolist() == library.encode(TEXT, add_special_tokens=False).ids
    assert load_tokenizer(tmp_path).special_ids == SpecialIds(1, 2, None, 0)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": {"content": "<|im_end|>"}}))
    assert load_tokenizer(tmp_path / "tokenizer.json").eos_id == 3


def test_a_rust_bpe_file_keeps_its_ids(tmp_path):
    merges = [{"left": 32, "right": 97, "token_id": 256}, {"left": 256, "right": 98, "token_id": 257}]
    (tmp_path / "tokenizer.rustbpe.json").write_text(json.dumps({"pattern": r" ?\S+|\s", "merges": merges}))
    tokenizer = load_tokenizer(tmp_path, SpecialIds(eos_id=300))
    assert tokenizer.encode("ab ab a\n\xad").tolist() == [97, 98, 257, 256, 10, 0xC2, 0xAD]
    assert tokenizer.vocab_size == 301 and tokenizer.decode([257, 10, 300, 97]) == " ab\n"


@pytest.mark.parametrize("contents", [b"", b"not a model", b'{"version": "1.0"'])
def test_a_file_that_is_no_tokenizer_is_named(contents, tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(contents)
    with pytest.raises(DataError, match=r"tokenizer\.model is damaged or is not a tokenizer"):
        load_tokenizer(tmp_path)


@pytest.fixture
def corpus(tmp_path):
    (tmp_path / "corpus.txt").write_text(TEXT, "utf-8")
    return tmp_path / "corpus.txt"


@pytest.mark.parametrize(
    ("tokenizer", "size"),
    [
        ({"type": "sentencepiece", "vocab_size": 310}, 310),
        ({"type": "bpe", "vocab_size": 280}, 280),
        ({"type": "rust_bpe", "mergeable_vocab_size": 280, "eos_id": 290}, 291),
    ],
)
def test_a_run_fits_its_vocabulary_once(tokenizer, size, corpus):
    first, second = (opened(text(corpus), tokenizer=tokenizer) for _ in range(2))
    assert first.vocab_size == size and first.fingerprint == second.fingerprint
    assert first.tokenizer_origin.startswith("built") and second.tokenizer_origin.startswith("loaded")
    assert first.tokenizer.decode(first.train.batch(1)["labels"][0]).strip("\ufffd") in TEXT


def test_a_new_run_refuses_keys_that_its_tokenizer_would_ignore():
    def check(**tokenizer):
        TokenizerSettings(**tokenizer).check_followed()

    for key, value in {"vocab_path": "gpt2", "eos_id": 0, "vocab_size": 8192}.items():
        with pytest.raises(ConfigError, match=f"tokenizer.{key} is set, but type byte would ignore it"):
            check(type="byte", **{key: value})
    check(type="auto", vocab_path="gpt2", add_special_tokens=False)
    check(vocab_size=259)


def test_settings_that_name_no_usable_vocabulary_are_refused(corpus, trained, tmp_path):
    trained["char"].save(tmp_path / "chars")
    for tokenizer, message in [
        ({"type": "sentencepiece"}, "vocab_path is needed by type sentencepiece"),
        ({"type": "hugging_face", "vocab_path": tmp_path / "absent"}, "There is no tokenizer at .*absent"),
        ({"type": "sentencepiece", "vocab_path": tmp_path / "chars"}, "chars holds a char vocabulary"),
        ({"vocab_path": tmp_path / "chars", "eos_id": 9}, "eos_id cannot be changed"),
        ({"type": "sentencepiece", "vocab_size": 100}, r"needs a vocab_size of at least 2\d\d, not 100"),
        ({"type": "bpe", "vocab_size": 100}, "needs at least 259 ids"),
    ]:
        with pytest.raises((ConfigError, DataError), match=message):
            opened(text(corpus), tokenizer=tokenizer)


@pytest.mark.parametrize(("kind", "output"), [("bpe", "bpe"), ("sentencepiece", "sp.model"), ("bpe", "bpe.json")])
def test_the_command_trains_a_vocabulary_and_keeps_an_old_one(kind, output, corpus, dragon, tmp_path):
    words = ["tokenizer", "--input", corpus, "--type", kind, "--vocab-size", 300, "--output", tmp_path / output]
    assert "300 ids" in dragon(*words).out
    tokenizer = load_tokenizer(tmp_path / output)
    assert tokenizer.decode(tokenizer.encode(AWKWARD)) == AWKWARD and tokenizer.eos_id is not None
    assert "--overwrite" in dragon(*words).err and dragon(*words, "--overwrite").status == 0
    assert {file.name for file in tmp_path.iterdir()} == {"corpus.txt", output}


def test_the_command_names_a_bad_record_and_writes_nothing(dragon, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "fine"}\n{"text"\n')
    for kind in ("bpe", "sentencepiece", "char"):
        outcome = dragon("tokenizer", "--input", tmp_path / "a.jsonl", "--type", kind, "--output", tmp_path / "out")
        assert outcome.status == 2 and "a.jsonl, line 2: broken JSON" in outcome.err
    assert not (tmp_path / "out").exists()


def test_the_vocabulary_only_build_prepares_a_jobs_data(corpus, dragon, tmp_path):
    job = corpora.settings(text(corpus), tokenizer={"type": "char"}, output_dir=str(tmp_path / "run"))
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
    outcome = dragon("tokenizer", "--config", tmp_path / "job.yaml", "--output", tmp_path / "chars")
    assert f"Tokenizer: char, {len(set(TEXT)) + 4} ids (built in" in outcome.out
    assert load_tokenizer(tmp_path / "chars").kind == "char" and not (tmp_path / "run").exists()


def test_a_corpus_is_refused_under_another_tokenizer_than_made_it(dragon, tmp_path):
    (tmp_path / "a.txt").write_text(prose(50), "utf-8")
    dragon("tokenizer", "--input", tmp_path / "a.txt", "--type", "char", "--output", tmp_path / "char")
    for name, tokenizer in {"bytes": "byte", "chars": tmp_path / "char"}.items():
        dragon(
            "preprocess", "--input", tmp_path / "a.txt", "--output-prefix", tmp_path / name, "--tokenizer", tokenizer
        )
    chars = megatron([tmp_path / "chars"])
    assert opened(chars, tokenizer={"vocab_path": str(tmp_path / "char")}).tokenizer.kind == "char"
    with pytest.raises(DataError, match=r"chars.tokenizer \(char, .* differs from the run's tokenizer \(byte"):
        opened(chars, tokenizer={"type": "byte"})
    with pytest.raises(DataError, match=r"chars.tokenizer .* differs from .*bytes.tokenizer"):
        opened(megatron([1, tmp_path / "bytes", 1, tmp_path / "chars"]), vocab_size=259)
