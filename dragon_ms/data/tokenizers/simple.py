"""Tokenizers without subwords: UTF-8 bytes, characters, and ids that stand for themselves."""

import codecs
import json
import re
import reprlib
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from dragon_ms.data.tokenizers.base import SpecialIds, StreamDecoder, Tokenizer
from dragon_ms.data.tokenizers.text_loss import TextLoss
from dragon_ms.errors import DataError

BYTES = 256


class ByteTokenizer(Tokenizer):
    """Ids 0 to 255 are bytes. BOS, EOS and PAD follow, unless `add_special_tokens` is false."""

    kind = "byte"
    accepts_raw_bytes = True

    def __init__(self, add_special_tokens: bool = True) -> None:
        special_ids = SpecialIds(BYTES, BYTES + 1, BYTES + 2) if add_special_tokens else SpecialIds()
        super().__init__(max(BYTES, special_ids.smallest_vocabulary()), special_ids)

    def encode(self, text: str) -> np.ndarray:
        return np.frombuffer(text.encode(errors="surrogateescape"), np.uint8).astype(np.int32)

    def spell(self, ids: Sequence[int]) -> str:
        return _as_bytes(ids).decode(errors="replace")

    def stream_decoder(self) -> StreamDecoder:
        return _ByteStreamDecoder(self)

    def count_bytes(self, ids: Iterable[int]) -> int:
        return len(_as_bytes(ids))

    def options(self) -> dict[str, Any]:
        return {"add_special_tokens": self.eos_id is not None}

    @classmethod
    def restore(cls, vocabulary: bytes, options: dict[str, Any]) -> "ByteTokenizer":
        return cls(**options)


class _ByteStreamDecoder(StreamDecoder):
    """Knows a broken character from an unfinished one, so it holds back three bytes at most."""

    def __init__(self, tokenizer: ByteTokenizer) -> None:
        super().__init__(tokenizer)
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def push(self, token: int) -> str:
        return self._utf8.decode(_as_bytes([token]))

    def flush(self) -> str:
        return self._utf8.decode(b"", final=True)


def _as_bytes(ids: Iterable[int]) -> bytes:
    return bytes(token for token in map(int, ids) if 0 <= token < BYTES)


PAD, BOS, EOS, UNK = "\0", "\1", "\2", "\3"


class CharTokenizer(Tokenizer):
    kind = "char"
    vocabulary_file = "vocab.json"

    def __init__(self, chars: Sequence[str], special_ids: SpecialIds) -> None:
        super().__init__(len(chars), special_ids)
        self._chars = list(chars)
        self._id_of_code_point = np.full(sys.maxunicode + 1, -1 if self.unk_id is None else self.unk_id, np.int32)
        self._id_of_code_point[[ord(char) for char in chars]] = np.arange(len(chars))

    @classmethod
    def fit(cls, texts: Iterable[str], include_unknown: bool = True) -> "CharTokenizer":
        chars = dict.fromkeys(PAD + BOS + EOS + UNK * include_unknown)
        for text in texts:
            chars |= dict.fromkeys(text)
        return cls(list(chars), SpecialIds(pad_id=0, bos_id=1, eos_id=2, unk_id=3 if include_unknown else None))

    def encode(self, text: str) -> np.ndarray:
        ids = self._id_of_code_point[np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")]
        if self.unk_id is None and (ids < 0).any():
            char = text[int(ids.argmin())]
            raise DataError(
                f"the character {char!r} (U+{ord(char):04X}) is not in the char vocabulary. "
                "Remove it, or build the vocabulary with include_unknown: true."
            )
        return ids

    def loss(self, text: str, ids: np.ndarray, continues: bool = False) -> TextLoss:
        lost = np.flatnonzero(sum(ids == special for special in self.special_ids.given().values()))
        example = f"{text[lost[0]]!r} is not in the vocabulary" if len(lost) else ""
        return TextLoss(len(ids), int(np.count_nonzero(ids == self.unk_id)), len(text), len(lost), example)

    def spell(self, ids: Sequence[int]) -> str:
        return "".join(self._chars[i] if 0 <= i < self.vocab_size and i != self.unk_id else "?" for i in ids)

    def vocabulary(self) -> bytes:
        specials = {"bos": self.bos_id, "eos": self.eos_id, "pad": self.pad_id, "unk": self.unk_id}
        return json.dumps({"chars": self._chars, **specials}).encode()

    @classmethod
    def restore(cls, vocabulary: bytes, options: dict[str, Any]) -> "CharTokenizer":
        stored = json.loads(vocabulary)
        return cls(stored["chars"], SpecialIds(stored["bos"], stored["eos"], stored["pad"], stored.get("unk")))


_ITEM = re.compile(r"[^\s,\[\]]+")


class PretokenizedTokenizer(Tokenizer):
    """Text is integers between spaces, commas and square brackets. Any other item is UNK, or an error."""

    kind = "pretokenized"

    def __init__(self, vocab_size: int, special_ids: SpecialIds | None = None) -> None:
        super().__init__(vocab_size, special_ids or SpecialIds())

    def encode(self, text: str) -> np.ndarray:
        try:
            ids = [int(item) if item.isdecimal() else self._stray(item) for item in _ITEM.findall(text)]
        except ValueError:  # Python refuses to convert thousands of digits
            raise DataError("a number is too long to be a token id. Put spaces or commas between the ids.") from None
        return self.checked(ids)

    def _stray(self, item: str) -> int:
        if self.unk_id is None:
            raise DataError(
                f"{reprlib.repr(item)} is not a token id, and the tokenizer pretokenized reads only ids such as "
                "'5 17 3'. Text needs another tokenizer."
            )
        return self.unk_id

    def loss(self, text: str, ids: np.ndarray, continues: bool = False) -> TextLoss:
        strays = 0 if self.unk_id is None else sum(not item.isdecimal() for item in _ITEM.findall(text))
        return TextLoss(len(ids), strays, len(text))

    def checked(self, ids: Sequence[int]) -> np.ndarray:
        """`ids` as int32, once they are known to lie in the vocabulary."""
        for token in (min(ids), max(ids)) if ids else ():
            if not 0 <= token < self.vocab_size:
                raise DataError(
                    f"token id {token} is outside the vocabulary of {self.vocab_size} ids. "
                    "Set vocab_size to that of the tokenizer that made the data."
                )
        return np.array(ids, np.int32)

    def spell(self, ids: Sequence[int]) -> str:
        return " ".join(map(str, ids))

    def count_bytes(self, ids: Iterable[int]) -> None:
        return None

    def options(self) -> dict[str, Any]:
        return {"vocab_size": self.vocab_size, **self.special_ids.given()}

    @classmethod
    def restore(cls, vocabulary: bytes, options: dict[str, Any]) -> "PretokenizedTokenizer":
        special_ids = dict(options)
        return cls(special_ids.pop("vocab_size"), SpecialIds(**special_ids))
