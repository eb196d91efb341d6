"""Refuses validation data that the run also trains on."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from dragon_ms.data.samples import Span
from dragon_ms.errors import DataError
from dragon_ms.files.cache import Cache

_PASSAGES = 16
_PASSAGE_TOKENS = 128
_SHORTEST_PASSAGE = 32
_MOST_SHARED = 0.25  # honest splits share some passages too, such as licences
_SEARCHED_TOKENS = 1 << 29
_TOKENS_AT_ONCE = 1 << 22


def check_held_out(valid: Sequence[Span], train: Sequence[Span]) -> None:
    """Two parts of one corpus are compared exactly. Of any other corpus, passages are looked for in training."""
    train_of_digest = {span.digest: span for span in train}
    others = [span for span in valid if span.digest not in train_of_digest]
    for span in valid:
        if (same := train_of_digest.get(span.digest)) and (count := _common_tokens(span, same)):
            raise DataError(
                f"The validation data overlaps the training data: {count:,} of the {len(span.tokens):,} held-out "
                f"tokens of {span.name} are trained on in {same.name}. Validate on other data; or remove eval_dataset "
                "(or valid_data_path), and hold out a part with split or train_split_ratio."
            )
    for span in others:
        share, place = _cached_search(span, train, _SEARCHED_TOKENS // (len(others) * len(train) or 1))
        if share >= _MOST_SHARED:
            raise DataError(
                f"The validation data overlaps the training data: about {share:.0%} of {span.name} also stands in "
                f"{train[place].name}. Take it out of the training data, or validate on other text."
            )


def _common_tokens(first: Span, second: Span) -> int:
    return max(min(first.end, second.end) - max(first.start, second.start), 0)


def _cached_search(valid: Span, train: Sequence[Span], most: int) -> tuple[float, int]:
    if sum(len(span.tokens) for span in train) <= _TOKENS_AT_ONCE:
        return _search(valid, train, most)

    def write(folder: Path) -> None:
        (folder / "found.json").write_text(json.dumps(_search(valid, train, most)))

    entry = Cache().entry("overlaps", [most, *(span.identity for span in (valid, *train))], write)
    share, place = json.loads((entry / "found.json").read_text())
    return share, place


def _search(valid: Span, train: Sequence[Span], most: int) -> tuple[float, int]:
    """The share of the passages found in the first `most` tokens of any training span, and the span with the most."""
    length = min(_PASSAGE_TOKENS, len(valid.tokens))
    if length < _SHORTEST_PASSAGE or not train:
        return 0.0, 0
    starts = np.linspace(0, len(valid.tokens) - length, min(_PASSAGES, len(valid.tokens) // length)).astype(np.int64)
    passages = [
        valid.tokens[start : start + length] for start in starts if _is_distinctive(valid.tokens, start, length)
    ]
    found = np.zeros((len(train), len(passages)), bool)
    for row, span in zip(found, train, strict=True):
        stored = [passage.astype(span.tokens.dtype).tobytes() for passage in passages]
        for block in _blocks(span.tokens[:most], length):
            row |= np.array([passage in block for passage in stored], bool)
    return int(found.any(0).sum()) / len(starts), int(found.sum(1).argmax())


def _is_distinctive(tokens: np.ndarray, start: int, length: int) -> bool:
    """What recurs even within the validation data is boilerplate, and proves nothing."""
    around = tokens[max(start - _TOKENS_AT_ONCE, 0) : start + _TOKENS_AT_ONCE]
    return around.tobytes().count(tokens[start : start + length // 4].tobytes()) == 1


def _blocks(tokens: np.ndarray, overlap: int) -> Iterator[bytes]:
    for first in range(0, len(tokens), _TOKENS_AT_ONCE):
        yield tokens[first : first + _TOKENS_AT_ONCE + overlap].tobytes()
