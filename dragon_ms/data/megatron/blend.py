"""Megatron's blend: a fixed interleaving that keeps every corpus within a sample or so of its share."""

from collections.abc import Sequence

import numpy as np

from dragon_ms.data.megatron.packed import Gatherer, PackedSamples, check_index_fits
from dragon_ms.data.native_loops import blend
from dragon_ms.data.samples import CorpusShare, Samples, TokenSpan
from dragon_ms.files.cache import Cache

_BYTES_A_SAMPLE = 10  # an int16 for its corpus, and an int64 for its number there


def normalize(weights: Sequence[float]) -> list[float]:
    shares = np.array(weights, np.float64)
    return (shares / shares.sum()).tolist()


class BlendedSamples(Samples):
    """The interleaving of `length` samples. In `rounds` after the first it comes again, and the parts go on."""

    def __init__(
        self,
        parts: Sequence[PackedSamples],
        weights: Sequence[float],
        length: int,
        cache: Cache,
        limits: Sequence[int] | None = None,
        rounds: int = 1,
    ) -> None:
        """`limits` are the most samples that a round takes of each part; unset, all."""
        super().__init__(parts[0].rules, length * rounds)
        self._parts, self._shares = parts, normalize(weights)
        self._gatherer = Gatherer([part.packed for part in parts], self.rules)
        limits = limits or [len(part) for part in parts]
        self._limits = np.array(limits, np.int64)

        def build() -> dict[str, np.ndarray]:
            check_index_fits(length, _BYTES_A_SAMPLE * length)
            corpus, number = blend(np.array(self._shares), self._limits, length)
            return {"corpus": corpus, "number": number.astype(np.min_scalar_type(max(limits)))}

        index = cache.arrays("blends", [self._shares, limits, length], build)
        self.corpus_of_sample, self._number_in_corpus = index["corpus"], index["number"]

    def tokens(self, numbers: np.ndarray) -> np.ndarray:
        rounds, places = np.divmod(numbers, len(self.corpus_of_sample))
        corpora = self.corpus_of_sample[places]
        return self._gatherer.rows(corpora, rounds * self._limits[corpora] + self._number_in_corpus[places].astype(int))

    def spans(self) -> list[TokenSpan]:
        return [span for part in self._parts for span in part.spans()]

    def corpus_shares(self) -> list[CorpusShare]:
        return [
            corpus._replace(share=share * corpus.share)
            for part, share in zip(self._parts, self._shares, strict=True)
            for corpus in part.corpus_shares()
        ]
