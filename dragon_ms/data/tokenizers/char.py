"""Characters as tokens, numbered in order of first appearance."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from dragon_ms.data.tokenizers.base import SpecialIds, Tokenizer
from dragon_ms.data.tokenizers.text_loss import TextLoss
from dragon_ms.errors import DataError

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
