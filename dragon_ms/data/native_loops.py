"""The data path's C++ loops, such as those that build Megatron's indices. Each has a twin in Python."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from dragon_ms.native import load_library

_Address = ctypes.c_char * 0  # several times quicker to make than an array's own `ctypes`


@functools.cache
def native_function(name: str) -> Callable[..., int] | None:
    """The function, if it is built. It takes writable, contiguous arrays as addresses, and integers as int64."""
    function = getattr(load_library(), name, None)
    return function and (lambda *values: function(*map(_as_argument, values)))


def _as_argument(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return _Address.from_buffer(value)  # type: ignore[arg-type]
    return ctypes.c_int64(int(value)) if isinstance(value, (int, np.integer)) else value


class Shuffler:
    """Shuffles exactly as `numpy.random.RandomState(seed)` does, which Megatron's sample order rests on."""

    def __init__(self, seed: int | list[int]) -> None:
        self._bits = np.random.MT19937()
        self._legacy = np.random.RandomState(self._bits)
        self._legacy.seed(seed)

    def shuffle(self, values: np.ndarray) -> None:
        """Shuffles a contiguous array in place."""
        native = native_function("dragon_data_shuffle")
        if native is None or values.itemsize != 4 or len(values) >= 2**32:
            self._legacy.shuffle(values)
        else:
            generator = self._bits.ctypes
            native(values, ctypes.c_uint32(len(values)), generator.next_uint32, generator.state)


def blend(shares: np.ndarray, limits: np.ndarray, samples: int) -> tuple[np.ndarray, np.ndarray]:
    """Each sample's corpus, and its number there. It goes to the corpus furthest behind its share, within `limits`."""
    assert samples <= limits.sum()
    shares, limits = np.ascontiguousarray(shares, np.float64), np.ascontiguousarray(limits, np.int64)
    corpus_of_sample, sample_in_corpus = np.empty(samples, np.int16), np.empty(samples, np.int64)
    if native := native_function("dragon_data_blend"):
        native(shares, limits, len(shares), samples, corpus_of_sample, sample_in_corpus)
        return corpus_of_sample, sample_in_corpus
    share, room, taken = shares.tolist(), limits.tolist(), [0] * len(shares)
    unspent = np.flatnonzero(limits).tolist()
    for sample in range(samples):
        lags = [share[corpus] * max(sample, 1) - taken[corpus] for corpus in unspent]
        chosen = unspent[lags.index(max(lags))]
        corpus_of_sample[sample], sample_in_corpus[sample] = chosen, taken[chosen]
        taken[chosen] += 1
        if taken[chosen] == room[chosen]:
            unspent.remove(chosen)
    return corpus_of_sample, sample_in_corpus
