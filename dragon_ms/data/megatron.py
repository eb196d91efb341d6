"""`BlendedMegatronDatasetDataLoader`: the samples of megatron-core's `GPTDataset`, in its order."""

import itertools
import logging
import math
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from dragon_ms.config.data import Blend, MegatronDataLoader
from dragon_ms.data.blend import BlendedSamples, normalize
from dragon_ms.data.cache import Cache
from dragon_ms.data.indexed import IndexedCorpus, Survey
from dragon_ms.data.loader import PHASES, VALIDATION_TOKENS, Loader, Phase
from dragon_ms.data.packed import PackedSamples, Packing
from dragon_ms.data.samples import PADDING, CorpusShare, SampleRules, Samples
from dragon_ms.errors import ConfigError, DataError

logger = logging.getLogger(__name__)


class MegatronLoader(Loader):
    def __init__(
        self, settings: MegatronDataLoader, seq_length: int, vocab_size: int | None, eos_id: int | None = None
    ) -> None:
        self._config = config = settings.config
        self._phase = settings.phase
        self._sizes = dict(zip(PHASES, settings.sizes, strict=True))
        self._cache = Cache(config.path_to_cache)
        self._opened: dict[str, tuple[IndexedCorpus, Survey]] = {}
        eod = config.eod if config.eod is not None and config.eod >= 0 else eos_id
        switches = {
            key: getattr(config, key) for key in ("eod_mask_loss", "reset_position_ids", "reset_attention_mask")
        }
        if eod is None and any(switches.values()):
            key = next(key for key in switches if switches[key])
            raise ConfigError(f"data_loader.config.{key} needs the id that ends a document; set data_loader.config.eod")
        if eod is not None and vocab_size and eod >= vocab_size and any(switches.values()):
            logger.warning(
                "data_loader.config.eod is %d, outside the vocabulary of %d ids, so no document ever ends and %s will "
                "do nothing. Set eod to the id that ends the corpus's documents",
                *(eod, vocab_size, ", ".join(key for key in switches if switches[key])),
            )
        pad = config.pad
        if pad == eod:
            logger.warning("pad and eod are both %d, so, as in megatron-core, no token counts as padding", pad)
            pad = PADDING
        self._rules = SampleRules(seq_length, vocab_size, -1 if eod is None else eod, pad, **switches)

    def samples(self, phase: Phase) -> Samples:
        return self._build(phase, self._sizes[phase], self._rules)

    def training(self) -> Samples:
        return self._exactly(self._phase, self._sizes[self._phase] or None, self._rules)

    def streams(self, length: int, rows: int) -> Samples:
        windows, size = length // self._rules.seq_length, self._sizes[self._phase]
        count = math.ceil(size / windows / rows) * rows if size else None
        return self._exactly(self._phase, count, replace(self._rules, seq_length=length))

    def validation(self, is_override: bool) -> Samples | None:
        phase: Phase = "valid"
        if is_override and (self._phase != "train" or not self._has("valid")):
            phase = self._phase
        elif not self._has("valid"):
            return None
        size = self._sizes[phase] or math.ceil(VALIDATION_TOKENS / self._rules.seq_length)
        return self._exactly(phase, size, self._rules)

    def identity(self) -> dict[str, Any]:
        blend, rules = self._blend(self._phase), self._rules
        return {
            "corpus contents": [self._open(prefix)[1].digest for prefix in blend.prefixes],
            "weights": blend.weights and normalize(blend.weights),
            "split": self._share_of_sequences(self._phase),
            "sizes": self._sizes[self._phase] or None,
            **{key: getattr(self._config, key) for key in ("seed", "add_extra_token_to_sequence")},
            "mid_level_dataset_surplus": self._config.mid_level_dataset_surplus,
            **{key: value for key, value in vars(rules).items() if key != "vocab_size"},
        }

    def _exactly(self, phase: Phase, size: int | None, rules: SampleRules) -> Samples:
        """Megatron builds a few more samples than it is asked for, and its trainers never read them."""
        samples = self._build(phase, size, rules)
        return _FirstSamples(samples, size) if size and size < len(samples) else samples

    def _build(self, phase: Phase, size: int | None, rules: SampleRules) -> Samples:
        prefixes, weights = self._blend(phase)
        if len(prefixes) == 1 and (weights is None or size is None or not self._config.data_path):
            return self._pack(prefixes[0], phase, size, rules)
        if weights is None:
            parts = [self._pack(prefix, phase, None, rules) for prefix in prefixes]
            lengths = [len(part) for part in parts]
            return BlendedSamples(
                parts, lengths, sum(lengths) if size is None else min(size, sum(lengths)), self._cache
            )
        if size is None:
            size = sum(self._packing(prefix, phase, None, rules).samples for prefix in prefixes)
        shares = normalize(weights)
        targets = [math.ceil(size * share) for share in shares]
        surplus = 1 + self._config.mid_level_dataset_surplus
        parts = [
            self._pack(prefix, phase, math.ceil(target * surplus), rules)
            for prefix, target in zip(prefixes, targets, strict=True)
        ]
        return BlendedSamples(parts, shares, sum(targets), self._cache)

    def _pack(self, prefix: str, phase: Phase, wanted: int | None, rules: SampleRules) -> PackedSamples:
        corpus, survey = self._open(prefix)
        for token in (survey.largest_id, survey.smallest_id):
            rules.check_id(token, corpus.prefix)
        packing = self._packing(prefix, phase, wanted, rules)
        if wanted is None and packing.samples == 0:
            raise DataError(
                f"The {phase} part of {corpus.prefix} has {packing.tokens:,} tokens, too few for one sample of "
                f"{rules.seq_length:,}. Give the corpora weights and set sizes, so that they are repeated."
            )
        return PackedSamples(corpus, survey.digest, packing, rules, self._cache)

    def _packing(self, prefix: str, phase: Phase, wanted: int | None, rules: SampleRules) -> Packing:
        corpus, config = self._open(prefix)[0], self._config
        first, end = (round(border * len(corpus)) for border in self._share_of_sequences(phase))
        tokens = corpus.first_token(end) - corpus.first_token(first)
        if tokens == 0:
            mend = "Rebuild it from more text."
            if len(corpus.tokens):
                mend = (
                    f"split: {config.split!r} divides whole sequences, and the corpus has {len(corpus):,}. "
                    "Change split, or preprocess with --documents paragraphs."
                )
            raise DataError(f"The {phase} part of {corpus.prefix} has no tokens. {mend}")
        extra_token = int(config.add_extra_token_to_sequence)
        keep_partial = phase == "valid" and not config.drop_last_partial_validation_sequence
        return Packing(first, end, tokens, rules.seq_length, wanted, config.seed, extra_token, keep_partial)

    def _open(self, prefix: str) -> tuple[IndexedCorpus, Survey]:
        if prefix not in self._opened:
            corpus = IndexedCorpus(prefix)
            self._opened[prefix] = corpus, corpus.survey(self._cache)
        return self._opened[prefix]

    def _has(self, phase: Phase) -> bool:
        start, end = self._share_of_sequences(phase)
        return start < end and self._config.blend(phase) is not None

    def _blend(self, phase: Phase) -> Blend:
        blend = self._config.blend(phase)
        if blend is None or not self._has(phase):
            mend = f"Give it a share in split ({self._config.split})" if blend else f"Set {phase}_data_path"
            raise DataError(f"This data_loader has no {phase} part. {mend}.")
        return blend

    def _share_of_sequences(self, phase: Phase) -> tuple[float, float]:
        number = PHASES.index(phase)
        return (self._borders[number], self._borders[number + 1]) if self._config.data_path else (0.0, 1.0)

    @cached_property
    def _borders(self) -> list[float]:
        return [0.0, *itertools.accumulate(normalize(self._config.split_weights))]


class _FirstSamples(Samples):
    def __init__(self, samples: Samples, length: int) -> None:
        super().__init__(samples.rules, length)
        self._samples = samples

    def tokens(self, numbers: np.ndarray) -> np.ndarray:
        return self._samples.tokens(numbers)

    def corpus_shares(self) -> list[CorpusShare]:
        return self._samples.corpus_shares()
