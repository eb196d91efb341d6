"""Ids that stand for themselves."""

import re
import reprlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from dragon_ms.data.tokenizers.base import SpecialIds, Tokenizer
from dragon_ms.data.tokenizers.text_loss import TextLoss
from dragon_ms.errors import DataError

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
