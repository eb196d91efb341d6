"""A damaged `.idx` gives a DataError, or samples of the corpus's own bytes; never another error or a stray read."""

from pathlib import Path

import numpy as np
import pytest

from dragon_ms.data import build_dataset
from dragon_ms.data.megatron.describe import describe_dataset
from dragon_ms.data.megatron.indexed import HEADER, MAGIC, VERSION
from dragon_ms.errors import DataError
from tests.data.corpora import megatron, write_corpus

LENGTHS = [5, 0, 30, 1, 12]
BYTE = 7
"""Every byte of the `.bin`, so that a token has a known value under any element type."""
TOKENS = {int.from_bytes(bytes([BYTE] * size), "little") for size in (1, 2, 4)}
EXTREMES = [0, 1, -1, 2**15, 2**31 - 1, -(2**31), 2**32, 2**62, 2**63 - 1, -(2**63)]
ROUNDS = 250


def flip_bits(index, rng):
    for place in rng.integers(len(index), size=rng.integers(1, 4)):
        index[place] ^= 1 << rng.integers(8)
    return index


def set_a_field(index, rng):
    count, offsets = len(LENGTHS), HEADER.size + 4 * len(LENGTHS)
    fields = [(9, 8), (17, 1), (18, 8), (26, 8)]
    fields += [(HEADER.size + 4 * i, 4) for i in range(count)] + [(offsets + 8 * i, 8) for i in range(2 * count + 1)]
    place, size = fields[rng.integers(len(fields))]
    index[place : place + size] = EXTREMES[rng.integers(len(EXTREMES))].to_bytes(8, "little", signed=True)[:size]
    return index


def splice(index, rng):
    start, end = sorted(rng.integers(len(index) + 1, size=2))
    return index[:start] + rng.bytes(rng.choice([0, end - start, rng.integers(20)])) + index[end:]


def forge(index, rng):
    """An index whose sizes add up, with any type, any borders and at times a negative length."""
    code, size = [(1, 1), (2, 1), (3, 2), (4, 4), (5, 8), (8, 2)][rng.integers(6)]
    tokens = 2 * sum(LENGTHS) // size
    borders = rng.integers(-2, tokens + 3, size=rng.integers(4))
    starts = np.concatenate(([0], np.sort(borders) if rng.random() < 0.7 else borders))
    documents = rng.choice(EXTREMES, rng.integers(4))
    arrays = (np.diff(starts, append=tokens).astype("<i4"), (starts * size).astype("<i8"), documents.astype("<i8"))
    return HEADER.pack(MAGIC, VERSION, code, len(starts), len(documents)) + b"".join(map(np.ndarray.tobytes, arrays))


@pytest.mark.parametrize("damage", [flip_bits, set_a_field, splice, forge])
def test_a_damaged_index_gives_a_clear_error_or_the_corpus_itself(damage, tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda file: None)
    prefix = write_corpus(tmp_path / "corpus", [np.full(length, BYTE * 257) for length in LENGTHS], "uint16")
    file = Path(f"{prefix}.idx")
    whole, rng = file.read_bytes(), np.random.default_rng(0)
    loader, refused = megatron([prefix], (None, 0, 0), seq_length=4, path_to_cache=str(tmp_path / "cache")), 0
    for _ in range(ROUNDS):
        file.unlink()  # an earlier round may still map it
        file.write_bytes(damage(bytearray(whole), rng))
        try:
            described, samples = describe_dataset(prefix), build_dataset(loader)
        except DataError as error:
            assert prefix in str(error)
            refused += 1
        else:
            assert described["tokens"] * np.dtype(described["dtype"]).itemsize == 2 * sum(LENGTHS)
            assert set(samples.take(np.arange(len(samples)))["input_ids"].flat) <= TOKENS
    assert 0 < refused < ROUNDS
