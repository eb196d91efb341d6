"""Ids that stand for themselves."""

import logging
import re
import reprlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from dragon_ms.data.tokenizers.base import SpecialIds, Tokenizer
from dragon_ms.errors import DataError

logger = logging.getLogger(__name__)

_ITEM = re.compile(r"[^\s,\[\]]+")


class PretokenizedTokenizer(Tokenizer):
    """Text is integers between spaces, commas and square brackets. Any other item is UNK, or is dropped."""

    kind = "pretokenized"

    def __init__(self, vocab_size: int, special_ids: SpecialIds | None = None) -> None:
        super().__init__(vocab_size, special_ids or SpecialIds())
        self._has_warned = False

    def encode(self, text: str) -> np.ndarray:
        try:
            ids = [int(item) if item.isdecimal() else self._stray(item) for item in _ITEM.findall(text)]
        except ValueError:  # Python refuses to convert thousands of digits
            raise DataError("a number is too long to be a token id. Put spaces or commas between the ids.") from None
        return self.checked([token for token in ids if token is not None])

    def _stray(self, item: str) -> int | None:
        if self.unk_id is None and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "%s is not a token id, so the tokenizer pretokenized drops it and all such items. "
                "Text needs another tokenizer",
                reprlib.repr(item),
            )
        return self.unk_id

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
