"""Finds out what kind of vocabulary a file or folder holds, and opens it."""

import json
from pathlib import Path

from dragon_ms.config.paths import expand_home
from dragon_ms.data.tokenizers.base import DESCRIPTOR_FILE, SpecialIds, SubwordTokenizer, Tokenizer
from dragon_ms.data.tokenizers.byte import ByteTokenizer
from dragon_ms.data.tokenizers.char import CharTokenizer
from dragon_ms.data.tokenizers.hugging_face import HuggingFaceTokenizer
from dragon_ms.data.tokenizers.pretokenized import PretokenizedTokenizer
from dragon_ms.data.tokenizers.sentence_piece import SentencePieceTokenizer
from dragon_ms.errors import DataError

_CLASSES: tuple[type[Tokenizer], ...] = (
    ByteTokenizer,
    CharTokenizer,
    PretokenizedTokenizer,
    SentencePieceTokenizer,
    HuggingFaceTokenizer,
)
_FILES_BY_PRIORITY = (
    DESCRIPTOR_FILE,
    f"tokenizer/{DESCRIPTOR_FILE}",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer.rustbpe.json",
    "vocab.json",
)
_SENTENCEPIECE_START = b"\n"  # the protobuf tag of its first piece
_FORMATS = "a SentencePiece model, a Hugging Face tokenizer.json, a char vocab.json or a tokenizer.rustbpe.json"


def find_vocabulary(path: Path) -> Path | None:
    """The file that `load_tokenizer(path)` starts from."""
    return next((file for file in (path, *(path / name for name in _FILES_BY_PRIORITY)) if file.is_file()), None)


def load_tokenizer(path: str | Path, special_ids: SpecialIds | None = None) -> Tokenizer:
    """Opens a saved tokenizer, a folder that holds one, or another tool's vocabulary file.

    `special_ids` replace those of a subword vocabulary.
    """
    file = find_vocabulary(expand_home(path))
    if file is None:
        raise DataError(f"There is no tokenizer at {path}. Name {_FORMATS}, or a folder that holds one.")
    try:
        return _load(file, special_ids or SpecialIds())
    except OSError as error:
        raise DataError(
            f"Cannot read the tokenizer file {error.filename or file}: {error.strerror or error}"
        ) from error
    except Exception as error:  # the libraries report a damaged file with bare exceptions
        raise DataError(f"{file} is damaged or is not a tokenizer. Expected {_FORMATS}.") from error


def _load(file: Path, special_ids: SpecialIds) -> Tokenizer:
    contents = file.read_bytes()
    if file.suffix != ".json" and not contents.startswith(b"{"):
        return SentencePieceTokenizer(contents, special_ids)
    try:
        stored = json.loads(contents)
    except ValueError:
        if not contents.startswith(_SENTENCEPIECE_START):
            raise
        return SentencePieceTokenizer(contents, special_ids)  # saved under a name that ends in .json
    if "options" in stored:
        cls = {cls.kind: cls for cls in _CLASSES}[stored["type"]]
        vocabulary = (file.parent / cls.vocabulary_file).read_bytes() if cls.vocabulary_file else b""
        chosen_ids = special_ids.given() if issubclass(cls, SubwordTokenizer) else {}
        return cls.restore(vocabulary, stored["options"] | chosen_ids)
    if "chars" in stored:
        return CharTokenizer.restore(contents, {})
    if "merges" in stored:
        return HuggingFaceTokenizer.from_rust_bpe(stored, special_ids)
    config_file = file.with_name("tokenizer_config.json")
    config = json.loads(config_file.read_bytes()) if config_file.is_file() else None
    return HuggingFaceTokenizer(json.dumps(stored, ensure_ascii=False), special_ids, config)
