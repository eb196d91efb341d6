"""From settings to the data of a run."""

import json
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dragon_ms.config import BDHSettings, Config
from dragon_ms.config.data import DatasetSettings, LoaderSettings, MegatronDataLoader, MockDataLoader, TextDataLoader
from dragon_ms.config.loader.errors import validate
from dragon_ms.config.tokenizer import TokenizerSettings
from dragon_ms.data.batches import TrainBatches, ValidationBatches
from dragon_ms.data.dataset import DatasetLoader
from dragon_ms.data.megatron.corpus_vocabulary import corpus_tokenizer
from dragon_ms.data.megatron.loader import MegatronLoader
from dragon_ms.data.mock import MockLoader
from dragon_ms.data.overlap import overlap_fault
from dragon_ms.data.samples import LEAST_VALIDATION_TOKENS, PHASES, Loader, Phase, SampleRules, Samples
from dragon_ms.data.text.loader import DEFAULT_TRAIN_SHARE, TextLoader
from dragon_ms.data.text.sources import open_text_files
from dragon_ms.data.tokenizers import PretokenizedTokenizer, Tokenizer
from dragon_ms.data.tokenizers.simple import BYTES
from dragon_ms.data.vocabulary import Vocabulary, check_compatible, open_vocabulary
from dragon_ms.errors import ConfigError, DataError
from dragon_ms.files.cache import Cache, digest

logger = logging.getLogger(__name__)

_VALIDATION_BATCHES = 4
_VERSION = 2
"""Of the rules by which settings become samples. A run keeps the one that it began with; version 1 recorded none."""
_NEW_RUN = "start a new run from these weights: set load_checkpoint and another output_dir, without resume_training."
_READ_OTHERWISE = (
    "The run was begun by an earlier version of dragon_ms, which made other tokens of some files: it dropped "
    "pretokenized items that are no ids, tokenised a long record in one piece, and kept BPE dropout on. If the files "
    "are unchanged, copy the cache that the run began with to cache_dir (unset: $DRAGON_CACHE_DIR or "
    f"~/.cache/dragon_ms), or remove such items, which gives the same tokens; or {_NEW_RUN}"
)


@dataclass(frozen=True)
class TrainingData:
    tokenizer: Tokenizer
    tokenizer_origin: str
    vocab_size: int
    """The model's."""
    train: TrainBatches
    valid: ValidationBatches | None
    identity: dict[str, Any]
    """All that the training samples depend on, as JSON data. It holds no paths, so data may move."""
    losses: Sequence[str] = ()
    """Lines for the log on text that did not become tokens."""

    @property
    def fingerprint(self) -> str:
        return digest(self.identity)

    def check_resume(self, saved_identity: Mapping[str, Any]) -> None:
        """Stops a run that would go on with other samples than it began with."""
        if changes := _changes(saved_identity, self.identity):
            corpora = ", ".join(corpus.name for corpus in self.train.samples.corpus_shares()[:5])
            raise DataError(
                f"The training data ({corpora}) has changed since the checkpoint was saved: {changes}.\n"
                + (_reader_note(saved_identity, self.identity) or f"Restore the data and its settings, or {_NEW_RUN}")
            )

    def describe(self, total_steps: int | None = None, validates: bool = True) -> list[str]:
        """Lines for the log, with each corpus's share and its epochs in `total_steps` (unset: one epoch's)."""
        train = self.train
        tokens_read = (total_steps or train.steps_per_epoch) * train.batch_size * train.seq_length
        lines = [f"Tokenizer: {self.tokenizer} ({self.tokenizer_origin})"]
        lines += [
            f"Corpus {name}: {tokens:,} training tokens, {share:.1%} of the samples, "
            f"{share * tokens_read / tokens:.3g} epochs"
            for name, share, tokens in train.samples.corpus_shares()
        ]
        lines += self.losses
        if total_steps and total_steps > train.steps_per_epoch and _leaves_tokens_unread(train.samples):
            needed = math.ceil(total_steps / train.steps_per_stream) * train.steps_per_stream * train.batch_size
            lines.append(
                f"Repeats: the same samples come again every {train.steps_per_epoch:,} steps, while part of the data "
                "is never read. A resume cannot change that. For new samples throughout, start the run without "
                f"data_loader.sizes, or set sizes[0] to {needed:,}"
            )
        if train.steps_per_stream > 1:
            length = train.steps_per_stream * train.seq_length
            lines.append(f"Streams: {length:,} tokens, read over {train.steps_per_stream} steps")
        if self.valid is None or not validates:
            reason = "the data has no validation part" if validates else "do_eval is off"
            return [*lines, f"Validation: none, because {reason}"]
        held_out = self.valid.samples
        corpora = ", ".join(f"{name} ({tokens:,} held-out tokens)" for name, _, tokens in held_out.corpus_shares())
        return [*lines, f"Validation: {len(held_out):,} fixed samples of {corpora}"]


def _changes(saved: Mapping[str, Any], identity: Mapping[str, Any]) -> str:
    return "; ".join(
        f"the {key} differ" if key == "corpus contents" else f"{key} was {saved.get(key)}, and is {value}"
        for key, value in json.loads(json.dumps(identity)).items()
        if saved.get(key) != value and key != "version"
    )


def _is_first_version(saved: Mapping[str, Any] | None) -> bool:
    return saved is not None and "version" not in saved


def _reader_note(saved: Mapping[str, Any], identity: Mapping[str, Any]) -> str | None:
    """Where the same files may have given other tokens."""
    is_old_text = _is_first_version(saved) and saved.get("loader") == "TextDataLoader"
    has_same_tokenizer = identity.get("tokenizer") in (None, saved.get("tokenizer"))
    differs = saved.get("corpus contents") != identity.get("corpus contents")
    return _READ_OTHERWISE if is_old_text and has_same_tokenizer and differs else None


def _leaves_tokens_unread(samples: Samples) -> bool:
    """Whether all the samples together miss more of some corpus than rounding explains."""
    length, corpora = samples.rules.seq_length, samples.corpus_shares()
    return not samples.endless and any((share * len(samples) + 2) * length < tokens for _, share, tokens in corpora)


def open_data(
    config: Config,
    global_batch_size: int | None = None,
    tokenizer: Tokenizer | None = None,
    saved_identity: Mapping[str, Any] | None = None,
) -> TrainingData:
    """Prepares the training and validation data. `tokenizer`, such as a stored model's, replaces the settings'.

    `saved_identity` is that of a run to resume, which keeps the tokenizer and the `eod` that it began with.
    """
    if config.train_dataset is None:
        raise ConfigError(
            "train_dataset is missing; add one, such as {data_loader: {type: TextDataLoader, path: a.txt}}"
        )
    batch_size, window = global_batch_size or config.global_batch_size, config.model_settings.seq_length
    settings = config.train_dataset.data_loader
    loader, vocabulary = _open_loader(config, "train_dataset", settings, tokenizer, saved_identity)
    if config.training.tbptt_persist_across_steps:
        samples = _streams(config, loader, batch_size, saved_identity)
    else:
        samples = loader.training(batch_size)
    train = TrainBatches(samples, batch_size, window, config.train_dataset.prefetch_size)
    held_out, losses = None, loader.losses()
    if config.eval_dataset:
        override = _open_override(config, tokenizer, vocabulary.tokenizer, saved_identity)
        held_out, losses = override.validation(True, _validation_tokens(config)), losses + override.losses()
    elif config.do_eval or config.run_mode == "eval":
        held_out = loader.validation(False, _validation_tokens(config))
    if held_out and config.do_eval and (fault := overlap_fault(held_out, samples)):
        message = f"The validation data overlaps the training data: {fault}"
        if not _is_first_version(saved_identity):
            raise DataError(message)
        logger.warning("%s This run goes on as it began, so its validation loss is too low.", message)
    identity = {
        **({} if _is_first_version(saved_identity) else {"version": _VERSION}),
        "loader": config.train_dataset.data_loader.type,
        "tokenizer": vocabulary.tokenizer.identity,
        "stream length": samples.rules.seq_length if config.training.tbptt_persist_across_steps else None,
        **loader.identity(),
    }
    vocab_size = config.model_settings.vocab_size or vocabulary.tokenizer.vocab_size
    valid = ValidationBatches(held_out, batch_size) if held_out else None
    return TrainingData(*vocabulary, vocab_size, train, valid, json.loads(json.dumps(identity)), losses)


def open_validation(
    config: Config,
    tokenizer: Tokenizer,
    batch_size: int | None = None,
    saved_identity: Mapping[str, Any] | None = None,
) -> ValidationBatches:
    """The validation data alone, for a trained model. With an `eval_dataset`, no training data is opened.

    With `saved_identity`, a part of the training data is refused unless that data is still the run's.
    """
    loader = None
    if config.eval_dataset:
        loader = _open_override(config, tokenizer, tokenizer, saved_identity)
    elif config.train_dataset:
        settings = config.train_dataset.data_loader
        saved = saved_identity if saved_identity and saved_identity.get("loader") == settings.type else None
        loader, _ = _open_loader(config, "train_dataset", settings, tokenizer, saved)
        has_own_corpora = isinstance(settings, MegatronDataLoader) and settings.config.valid_data_path
        if saved and not has_own_corpora and (changes := _changes(saved, loader.identity())):
            advice = _reader_note(saved, loader.identity()) or "Restore it."
            raise DataError(f"The run's data has changed since the checkpoint was saved: {changes}. {advice}")
    samples = loader.validation(bool(config.eval_dataset), _validation_tokens(config)) if loader else None
    for line in loader.losses() if loader else ():
        logger.warning(line)
    if samples is None:
        raise DataError(
            "There is no data to evaluate on. Add an eval_dataset, or give train_dataset a validation part."
        )
    return ValidationBatches(samples, batch_size or config.global_batch_size)


def build_dataset(
    data_loader: Mapping[str, Any] | LoaderSettings,
    phase: Phase = "train",
    *,
    seq_length: int | None = None,
    tokenizer: Tokenizer | Mapping[str, Any] | None = None,
    vocab_size: int | None = None,
    seed: int = 0,
) -> Samples:
    """The samples of a `data_loader` mapping. The other arguments stand for the rest of a YAML file."""
    if phase not in PHASES:
        raise ConfigError(f"phase is {phase!r}, but must be one of {', '.join(PHASES)}")
    settings = validate(DatasetSettings, {"data_loader": data_loader}).data_loader
    length = seq_length or settings.sample_length or BDHSettings.model_fields["seq_length"].default
    chosen = validate(TokenizerSettings, tokenizer) if isinstance(tokenizer, Mapping) else tokenizer
    if chosen is None and isinstance(settings, MegatronDataLoader):
        return MegatronLoader(settings, length, vocab_size, corpus_tokenizer(settings.config.prefixes)).samples(phase)
    if chosen is None and isinstance(settings, MockDataLoader):
        vocab_size = vocab_size or settings.vocab_size or BYTES
    return _make_loader(settings, chosen, length, vocab_size, seed)[0].samples(phase)


def _validation_tokens(config: Config) -> int:
    batch_tokens = config.global_batch_size * config.model_settings.seq_length
    return max(LEAST_VALIDATION_TOKENS, _VALIDATION_BATCHES * batch_tokens)


def _streams(config: Config, loader: Loader, batch_size: int, saved_identity: Mapping[str, Any] | None) -> Samples:
    window, length = config.model_settings.seq_length, config.stream_length
    began_with = (saved_identity or {}).get("stream length")
    if config.training.min_logical_block_size is None:
        while length > 2 * window and not loader.holds_streams(length, batch_size):
            length -= window
        length = began_with or length
    streams = loader.streams(length, batch_size)
    if streams.rules.seq_length == window and began_with != window:
        advice = f"Raise training.min_logical_block_size to {2 * window} or more"
        if length > window:
            advice = "The text, or each of its records, is too short for a second one. Lower seq_length"
        raise ConfigError(
            f"training.tbptt_persist_across_steps would carry nothing, because a stream is one window of {window} "
            f"tokens. {advice}; or remove the key."
        )
    return streams


def _open_override(
    config: Config, given: Tokenizer | None, training_tokenizer: Tokenizer, saved_identity: Mapping[str, Any] | None
) -> Loader:
    assert config.eval_dataset
    settings = config.eval_dataset.data_loader
    training = config.train_dataset and config.train_dataset.data_loader
    if isinstance(settings, TextDataLoader) and isinstance(training, TextDataLoader):
        cache_dir = settings.cache_dir or (training.cache_dir and training.cache_dir / "validation")
        settings = settings.replace(cache_dir=cache_dir)
    elif not isinstance(settings, TextDataLoader):
        given = training_tokenizer  # ids bring no vocabulary of their own
    saved = saved_identity if isinstance(settings, TextDataLoader) else None
    loader, vocabulary = _open_loader(config, "eval_dataset", settings, given, saved)
    check_compatible(training_tokenizer, vocabulary.tokenizer)
    if saved and isinstance(settings, TextDataLoader) and isinstance(training, TextDataLoader):
        is_training_text = loader.identity()["corpus contents"] == saved.get("corpus contents")
        if is_training_text and settings.train_split_ratio is None:  # a stored run meant the part that it holds out
            settings = settings.replace(train_split_ratio=training.train_split_ratio or DEFAULT_TRAIN_SHARE)
            loader, _ = _open_loader(config, "eval_dataset", settings, given, saved)
    return loader


def _open_loader(
    config: Config,
    section: str,
    settings: LoaderSettings,
    tokenizer: Tokenizer | None,
    saved_identity: Mapping[str, Any] | None = None,
) -> tuple[Loader, Vocabulary]:
    model = config.model_settings
    if settings.sample_length not in (None, model.seq_length):
        raise ConfigError(
            f"seq_length is {settings.sample_length} in {section}.data_loader, but {model.seq_length} in "
            "model.model_config; make them equal, or remove the first"
        )
    if section == "train_dataset" and isinstance(settings, TextDataLoader) and _is_first_version(saved_identity):
        settings = _as_first_version_read(settings)
    chosen = tokenizer or config.tokenizer
    return _make_loader(settings, chosen, model.seq_length, model.vocab_size, config.seed, saved_identity)


def _as_first_version_read(settings: TextDataLoader) -> TextDataLoader:
    if settings.source == "local_text" and settings.validation_files:
        logger.warning("This run began when local_text passed over validation_files, and goes on without them")
        settings = settings.replace(validation_files=())
    return settings.replace(quoting=True) if settings.format == "csv" else settings


def _make_loader(
    settings: LoaderSettings,
    tokenizer: Tokenizer | TokenizerSettings | None,
    seq_length: int,
    vocab_size: int | None,
    seed: int,
    saved_identity: Mapping[str, Any] | None = None,
) -> tuple[Loader, Vocabulary]:
    source = cache = None
    if isinstance(settings, TextDataLoader):
        cache = Cache(settings.cache_dir)
        source = open_text_files(settings, cache)
        if _is_first_version(saved_identity):
            source = replace(source, in_both=())  # the search for overlap warns of such files
    if isinstance(tokenizer, Tokenizer):
        vocabulary = Vocabulary(tokenizer, "the stored model's")
    elif tokenizer is None and (own := _tokenizer_of_corpora(settings, vocab_size, saved_identity)):
        vocabulary = Vocabulary(own, "the corpus's own")
    else:
        is_text = settings.holds_text and not (source and source.rules.sequence_field)
        default = TokenizerSettings(type="byte" if is_text else "pretokenized")
        size = vocab_size or getattr(settings, "vocab_size", None)
        vocabulary = open_vocabulary(tokenizer or default, size, source, cache)
    vocab_size = vocab_size or vocabulary.tokenizer.vocab_size
    if isinstance(settings, MegatronDataLoader):
        made_with = corpus_tokenizer(settings.config.prefixes, vocabulary.tokenizer)
        is_bare = isinstance(vocabulary.tokenizer, PretokenizedTokenizer) and vocabulary.tokenizer.eos_id is None
        meaning = made_with if made_with and is_bare else vocabulary.tokenizer
        merges = not _is_first_version(saved_identity)
        return MegatronLoader(settings, seq_length, vocab_size, meaning, saved_identity, merges), vocabulary
    if isinstance(settings, TextDataLoader):
        assert source
        rules = SampleRules(seq_length, vocab_size)
        try:
            return TextLoader(settings, source, vocabulary.tokenizer, rules, seed, saved_identity), vocabulary
        except DataError as error:
            if _is_first_version(saved_identity) and vocabulary.tokenizer.kind == "pretokenized":
                raise DataError(f"{error}\n{_READ_OTHERWISE}") from error
            raise
    if isinstance(settings, MockDataLoader):
        return MockLoader(settings, seq_length, vocab_size, seed), vocabulary
    return DatasetLoader(settings, SampleRules(seq_length, vocab_size), vocabulary.tokenizer, seed), vocabulary


def _tokenizer_of_corpora(
    settings: LoaderSettings, vocab_size: int | None, saved_identity: Mapping[str, Any] | None
) -> Tokenizer | None:
    """None where the run reads bare ids below the model's `vocab_size`, or began so."""
    own = corpus_tokenizer(settings.config.prefixes) if isinstance(settings, MegatronDataLoader) else None
    if own and vocab_size:
        began_bare = (saved_identity or {}).get("tokenizer") == PretokenizedTokenizer(vocab_size).identity
        return None if began_bare or isinstance(own, PretokenizedTokenizer) else own
    return own
