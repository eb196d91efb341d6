"""Finds validation data that the run also trains on.

Passages are drawn evenly from the validation tokens, each within one document, and looked for in the training tokens.
Where those are too many to read, the corpora's indices say which documents could hold a passage.
"""

import bisect
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dragon_ms.data.samples import Samples, TokenSpan
from dragon_ms.files.cache import Cache

_PASSAGES = 1024
_PASSAGE_TOKENS = 128
_SHORTEST_PASSAGE = 8
_MOST_SHARED = 0.25  # honest splits share some passages too, such as licences
_MOST_COPIES = 4  # within the validation data; what comes more often is boilerplate
_SEARCHED_TOKENS = 1 << 30
_BLOCK = 1 << 15
_QUICK_SEARCH_TOKENS = 1 << 22
_MOST_CANDIDATES = 1024
_NEIGHBOURS = 8
_FEWEST_DOCUMENTS = 32  # that may stand for all the validation data
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class _Passage(NamedTuple):
    span: TokenSpan
    document: int
    start: int
    """In the whole corpus."""
    tokens: np.ndarray


def overlap_fault(valid: Samples, train: Samples) -> str | None:
    """What of `valid` is trained on, with advice. Two parts of one corpus are compared by their places alone."""
    held_out, trained = valid.spans(), list({span.identity: span for span in train.spans()}.values())
    train_of_digest = {span.digest: span for span in trained}
    for span in held_out:
        if (same := train_of_digest.get(span.digest)) and (count := _common_tokens(span, same)):
            return (
                f"{count:,} of the {len(span.tokens):,} held-out tokens of {span.name} are trained on in {same.name}. "
                "Validate on other data; or remove eval_dataset (or valid_data_path), and hold out a part with split "
                "or train_split_ratio."
            )
    if not (held_out and trained) or len({span.digest for span in (*held_out, *trained)}) == 1:
        return None
    share, source, place = _cached_search(held_out, [corpus.share for corpus in valid.corpus_shares()], trained)
    if share < _MOST_SHARED:
        return None
    return (
        f"about {share:.0%} of its tokens are trained on, such as those of {held_out[source].name} in "
        f"{trained[place].name}. Take them out of the training data, or validate on other text."
    )


def _common_tokens(first: TokenSpan, second: TokenSpan) -> int:
    return max(min(first.end, second.end) - max(first.start, second.start), 0)


def _cached_search(
    valid: Sequence[TokenSpan], shares: list[float], train: Sequence[TokenSpan]
) -> tuple[float, int, int]:
    if sum(len(span.tokens) for span in (*valid, *train)) <= _QUICK_SEARCH_TOKENS:
        return _search(valid, shares, train)

    def write(folder: Path) -> None:
        (folder / "found.json").write_text(json.dumps(_search(valid, shares, train)))

    entry = Cache().entry("overlaps", [shares, *(span.identity for span in (*valid, *train))], write)
    share, source, place = json.loads((entry / "found.json").read_text())
    return share, source, place


def _search(valid: Sequence[TokenSpan], shares: list[float], train: Sequence[TokenSpan]) -> tuple[float, int, int]:
    """The share of the validation tokens that is found, and the numbers of two spans that have some in common."""
    drawn = _draw(valid, shares)
    passages = [passage for passage in drawn if _is_telling(passage.tokens)]
    if not passages:
        return 0.0, 0, 0
    too_plain, copies = len(drawn) - len(passages), np.zeros(len(passages), int)
    for _, counts in _count(passages, list({span.identity: span for span in valid}.values())):
        copies += counts
    passages = [passage for passage, count in zip(passages, copies, strict=True) if count <= _MOST_COPIES]
    if not passages:
        return 0.0, 0, 0
    digests, places = np.array([passage.span.digest for passage in passages]), np.full(len(passages), -1)
    for place, counts in _count(passages, train):
        places[(counts > 0) & (digests != train[place].digest)] = place
    share = 0.0
    if sum(len(span.tokens) for span in train) > _SEARCHED_TOKENS:
        _search_by_lengths(passages, train, places, _NEIGHBOURS)
        is_settled = _search_by_lengths(passages, train, places, 1)
        settled = [passage for passage, flag in zip(passages, is_settled, strict=True) if flag]
        if len({(passage.span.digest, passage.document) for passage in settled}) >= _FEWEST_DOCUMENTS:
            share = float(np.mean(places[is_settled] >= 0)) * len(passages) / (len(passages) + too_plain)
    found = int(places.argmax())
    source = [span.identity for span in valid].index(passages[found].span.identity)
    return max(share, np.count_nonzero(places >= 0) / (len(passages) + too_plain)), source, int(places[found])


def _draw(valid: Sequence[TokenSpan], shares: list[float]) -> list[_Passage]:
    """Each is a short document, or a piece of a long one. A document's last token, often a marker, is left out."""
    passages = []
    for position in np.interp((np.arange(_PASSAGES) + 0.5) / _PASSAGES, np.cumsum([0, *shares]), range(len(valid) + 1)):
        span = valid[min(int(position), len(valid) - 1)]
        token = span.start + int(position % 1 * len(span.tokens))
        document = _document_at(span, token)
        first, end = max(_first_token(span, document), span.start), min(_first_token(span, document + 1), span.end) - 1
        start = max(min(token - _PASSAGE_TOKENS // 2, end - _PASSAGE_TOKENS), first)
        tokens = span.tokens[start - span.start : min(start + _PASSAGE_TOKENS, end) - span.start]
        passages.append(_Passage(span, document, start, tokens))
    return passages


def _is_telling(tokens: np.ndarray) -> bool:
    """A few tokens, or one pattern over and over, stand in any corpus."""
    return len(tokens) >= _SHORTEST_PASSAGE and tokens.tobytes().find(tokens[: len(tokens) // 2].tobytes(), 1) < 0


def _document_at(span: TokenSpan, token: int) -> int:
    # np.searchsorted would copy the offsets, which lie unaligned in the index.
    return bisect.bisect_right(span.byte_offsets, token * span.tokens.itemsize) - 1


def _first_token(span: TokenSpan, document: int) -> int:
    return int(span.byte_offsets[document]) // span.tokens.itemsize if document < len(span.byte_offsets) else span.end


def _joined(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    mixed = first * _MULTIPLIER
    return (mixed ^ mixed >> np.uint64(29)) + second


def _window_hashes(values: np.ndarray, widest: int) -> dict[int, np.ndarray]:
    """For each width 1, 2, 4, ... `widest`: a hash of the window that starts at each of `values`' last axis."""
    hashes, width = {1: values.astype(np.uint64) + _MULTIPLIER}, 1
    while width < widest:
        hashes[2 * width] = _joined(hashes[width][..., :-width], hashes[width][..., width:]) * _MULTIPLIER
        width *= 2
    return hashes


class _Table:
    """Looks many hashes up among a few."""

    def __init__(self, hashes: Sequence[np.uint64]) -> None:
        self.keys, self.key_of_item = np.unique(np.array(hashes, np.uint64), return_inverse=True)
        self._may_hold = np.zeros(1 << 18, bool)
        self._may_hold[self._slots(self.keys)] = True

    def find(self, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The places of those `hashes` that are keys, and the numbers of their keys."""
        places = np.flatnonzero(self._may_hold.take(self._slots(hashes)))
        numbers = np.searchsorted(self.keys, hashes[places]) % len(self.keys)
        is_key = self.keys[numbers] == hashes[places]
        return places[is_key], numbers[is_key]

    @staticmethod
    def _slots(hashes: np.ndarray) -> np.ndarray:
        return (hashes >> np.uint64(46)).view(np.int64)


def _count(passages: Sequence[_Passage], spans: Sequence[TokenSpan]) -> Iterator[tuple[int, np.ndarray]]:
    """Each span's number, and how often each passage stands in what is read of it.

    A passage is known by its first and last window of the widest power of two that fits, and by their distance.
    """
    heads, wholes, distances = [], [], defaultdict(set)
    for *_, tokens in passages:
        width = 1 << len(tokens).bit_length() - 1
        hashes = _window_hashes(tokens, width)[width]
        heads.append(hashes[0])
        wholes.append(_joined(hashes[:1] + np.uint64(len(tokens)), hashes[-1:])[0])
        distances[width].add(len(tokens) - width)
    head_table, table = _Table(heads), _Table(wholes)
    share_read = _SEARCHED_TOKENS / sum(len(span.tokens) for span in spans)
    for number, span in enumerate(spans):
        counts = np.zeros(len(table.keys), int)
        for block in _blocks(span.tokens, share_read):
            windows = _window_hashes(block, max(distances))
            for width, apart in distances.items():
                hashes, steps = windows[width], np.array(list(apart))
                starts = head_table.find(hashes[:_BLOCK])[0][:, None]
                lengths, ends = (width + steps).astype(np.uint64), starts + steps
                keys = _joined(hashes[starts] + lengths, hashes[np.minimum(ends, len(hashes) - 1)])
                np.add.at(counts, table.find(keys[ends < len(hashes)])[1], 1)
        yield number, counts[table.key_of_item]


def _blocks(tokens: np.ndarray, share: float) -> Iterator[np.ndarray]:
    """All of them, or about `share`: a quarter of that from each end, where files are cut, and the rest spread."""
    count = -(-len(tokens) // _BLOCK)
    numbers = np.arange(count)
    if share < 1:
        quarter = int(share * count / 4) + 1
        spread = np.linspace(0, count - 1, 2 * quarter).astype(int)
        numbers = np.unique(np.concatenate([numbers[:quarter], spread, numbers[-quarter:]]))
    return (tokens[number * _BLOCK : (number + 1) * _BLOCK + _PASSAGE_TOKENS] for number in numbers)


def _search_by_lengths(
    passages: Sequence[_Passage], train: Sequence[TokenSpan], places: np.ndarray, run: int
) -> np.ndarray:
    """Looks for each passage wherever `run` training documents have the lengths of those around it.

    Notes the spans in `places`, and returns whether all such documents were read: for common lengths they are not.
    """
    hashes, offsets = [], []
    for span, document, start, _ in passages:
        first = max(min(document, _document_at(span, span.end - 1) + 1 - run), 0)
        borders = np.array([_first_token(span, number) for number in range(first, first + run + 1)])
        hashes.append(_run_hashes(borders, run)[0])
        offsets.append(start - int(borders[0]))
    table = _Table(hashes)
    counts, candidates = np.zeros(len(table.keys), int), defaultdict(list)
    for place, span in enumerate(train):
        for first in range(_document_at(span, span.start), _document_at(span, span.end - 1) + 1, _BLOCK):
            borders = span.byte_offsets[first : first + _BLOCK + run] // span.tokens.itemsize
            if len(borders) < _BLOCK + run:
                borders = np.append(borders, span.end)
            documents, keys = table.find(_run_hashes(borders, run))
            counts += np.bincount(keys, minlength=len(counts))
            is_rare = counts[keys] <= _MOST_CANDIDATES
            for key, token in zip(keys[is_rare].tolist(), borders[documents[is_rare]].tolist(), strict=True):
                candidates[key].append((place, token - span.start))
    is_settled = counts[table.key_of_item] <= _MOST_CANDIDATES
    for number in np.flatnonzero(is_settled & (places < 0)):
        wanted, own = passages[number].tokens, passages[number].span.digest
        for place, token in candidates[table.key_of_item[number]]:
            there = train[place].tokens[token + offsets[number] :][: len(wanted)]
            if train[place].digest != own and np.array_equal(there, wanted):
                places[number] = place
                break
    return is_settled


def _run_hashes(borders: np.ndarray, run: int) -> np.ndarray:
    return _window_hashes(np.diff(borders), run)[run] * _MULTIPLIER
