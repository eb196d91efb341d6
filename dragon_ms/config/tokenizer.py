"""`tokenizer`: the vocabulary."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

from pydantic import model_validator

from dragon_ms.config import dialects
from dragon_ms.config.loader.section import BadKey, Count, Natural, OptionalPath, Section
from dragon_ms.errors import ConfigError

_SPECIAL_ID_KEYS = ("bos_id", "eos_id", "pad_id", "unk_id")
_KEYS_OF_TOKENIZER = {
    "byte": ("add_special_tokens",),
    "char": ("vocab_path", "include_unknown"),
    "pretokenized": ("vocab_size", *_SPECIAL_ID_KEYS),
    "sentencepiece": ("vocab_path", "vocab_size", "model_type", *_SPECIAL_ID_KEYS),
    "bpe": ("vocab_path", "vocab_size", "mergeable_vocab_size", "pattern", *_SPECIAL_ID_KEYS),
    "hugging_face": ("vocab_path", *_SPECIAL_ID_KEYS),
    "auto": ("vocab_path", *_SPECIAL_ID_KEYS),
}


class TokenizerSettings(Section):
    """How text becomes ids."""

    type: Annotated[
        Literal["byte", "char", "pretokenized", "sentencepiece", "hugging_face", "bpe", "auto"],
        dialects.TOKENIZER_TYPES,
    ] = "byte"
    """The kind of vocabulary. `auto`, the default beside `vocab_path`, takes what that holds."""
    vocab_path: OptionalPath = None
    """The vocabulary's file, folder or Hugging Face id. One that can be fitted and is absent is saved there."""
    add_special_tokens: bool = True
    """`byte`: adds BOS, EOS and PAD after the 256 bytes."""
    include_unknown: bool = True
    """`char`: keeps an id for characters that the corpus lacks."""
    vocab_size: Count | None = None
    """`pretokenized`: the number of ids. `sentencepiece` and `bpe`: the size to train, special ids included."""
    model_type: Literal["bpe", "unigram"] = "bpe"
    """`sentencepiece`: the algorithm to train with."""
    mergeable_vocab_size: Count | None = None
    """`bpe`: bytes and merges to train, in place of `vocab_size`; special ids are then only those stated."""
    pattern: str | None = None
    """`bpe`: the regular expression that splits text before merging."""
    bos_id: Natural | None = None
    """Id that begins a document."""
    eos_id: Natural | None = None
    """Id that ends a document."""
    pad_id: Natural | None = None
    """Id of padding."""
    unk_id: Natural | None = None
    """Id of an unknown symbol."""

    @property
    def can_be_fitted(self) -> bool:
        size = self.vocab_size or (self.type == "bpe" and self.mergeable_vocab_size)
        return self.type == "char" or (self.type in ("sentencepiece", "bpe") and bool(size))

    @classmethod
    def prepare(cls, given: Any) -> Any:
        if isinstance(given, Mapping) and given.get("vocab_path"):
            return {"type": "auto", **given}
        return {"type": given} if isinstance(given, str) else given

    def unused(self) -> Iterable[str]:
        return [key for key in type(self).model_fields if key not in ("type", *_KEYS_OF_TOKENIZER[self.type])]

    def check_followed(self) -> None:
        """Refuses a key that asks for other ids than `type` gives. A run that has begun is not held to this."""
        unused = set(self.unused())
        if self.type == "byte" and self.vocab_size == 256 + 3 * self.add_special_tokens:
            unused.remove("vocab_size")
        for key in ("vocab_path", *_SPECIAL_ID_KEYS, *(["vocab_size"] if self.type in ("byte", "char") else [])):
            if key in unused and getattr(self, key) is not None:
                wanted = "auto, to load it" if key == "vocab_path" else "one that takes it, such as bpe"
                raise ConfigError(
                    f"tokenizer.{key} is set, but type {self.type} would ignore it. "
                    f"Remove the key, or set tokenizer.type to {wanted}."
                )

    @model_validator(mode="after")
    def _check_vocabulary(self) -> "TokenizerSettings":
        if "vocab_path" in _KEYS_OF_TOKENIZER[self.type] and not (self.vocab_path or self.can_be_fitted):
            other_way = ", or set vocab_size to train one" if self.type in ("sentencepiece", "bpe") else ""
            raise BadKey("vocab_path", f"is needed by type {self.type}; name the vocabulary's file{other_way}")
        if self.type == "bpe" and self.vocab_size and self.mergeable_vocab_size:
            raise BadKey("mergeable_vocab_size", "and vocab_size are both set; keep one of them")
        for key in _SPECIAL_ID_KEYS:
            if self.type == "pretokenized" and self.vocab_size and (getattr(self, key) or 0) >= self.vocab_size:
                raise BadKey(key, f"is {getattr(self, key)}, outside the vocabulary of {self.vocab_size} ids")
        return self
