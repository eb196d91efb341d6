"""Reads a batch's rows from the packed corpora of a blend, in one native call where the library is built."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dragon_ms.data.megatron.indexed import CODE_OF_TYPE, IndexedCorpus
from dragon_ms.data.megatron.native_calls import native_function
from dragon_ms.data.samples import PADDING, SampleRules


class PackedCorpus(NamedTuple):
    """A corpus with the arrays of `packed.build_index`."""

    corpus: IndexedCorpus
    tokens_read: int
    """For each sample. The rest of its row is padding."""
    order: np.ndarray
    starts: np.ndarray
    shuffle: np.ndarray


class Gatherer:
    def __init__(self, parts: Sequence[PackedCorpus], rules: SampleRules) -> None:
        self._parts, self._rules = parts, rules
        self._table = np.array([_describe(part) for part in parts], np.uint64)

    def rows(self, part_of_row: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        """int32 [rows, seq_length + 1]: each row's sample of its part, with PADDING where there is no token."""
        rules, part_of_row, numbers = self._rules, part_of_row.astype(np.int64), numbers.astype(np.int64)
        rows = np.empty((len(numbers), rules.seq_length + 1), np.int32)
        native = native_function("dragon_data_read_rows")
        if native and native(self._table, part_of_row, numbers, *rows.shape, rules.pad, rules.id_limit, rows):
            return rows
        for row, part, number in zip(rows, part_of_row, numbers, strict=True):  # raises what stopped the C++ loop
            self._read_row(self._parts[part], number, row)
        return rows

    def _read_row(self, part: PackedCorpus, number: int, row: np.ndarray) -> None:
        place, skip = part.starts[part.shuffle[number]].tolist()
        pieces, done = [], 0
        while done < part.tokens_read and place < len(part.order):
            pieces.append(part.corpus[part.order[place]][skip : skip + part.tokens_read - done])
            done, place, skip = done + len(pieces[-1]), place + 1, 0
        row[:done] = self._rules.checked(np.concatenate(pieces), part.corpus.prefix)
        row[done:] = PADDING


def _describe(part: PackedCorpus) -> list[int]:
    """The fields of `PackedCorpus` in sample_loops.cc."""
    corpus = part.corpus
    fields = [array.ctypes.data for array in (corpus.tokens, corpus.lengths, corpus.byte_offsets)]
    fields += [CODE_OF_TYPE[corpus.dtype.name], part.tokens_read]
    for indices in (part.order, part.starts, part.shuffle):
        fields += [indices.ctypes.data, indices.itemsize, indices.size]
    return fields
