"""From prompts to streamed text."""

import logging
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from dragon_ms.checkpoint import StoredModel, open_model
from dragon_ms.config import Architecture
from dragon_ms.config.generation import ContextStrategy, GenerationSettings
from dragon_ms.config.loader.errors import validate
from dragon_ms.config.registry import import_parts
from dragon_ms.data import PretokenizedTokenizer, Tokenizer, build_tokenizer
from dragon_ms.errors import DataError, DragonError
from dragon_ms.inference.decoding import Window, continue_rows
from dragon_ms.inference.loading import instantiate, tokenizer_of
from dragon_ms.inference.sampling import Sampler

if TYPE_CHECKING:
    from dragon_ms.model.language_model import LanguageModel

logger = logging.getLogger(__name__)

_CONTROL = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")
_MAX_SILENT_TOKENS = 1024  # under max_chars alone, a model that gives nothing but EOS would never finish


def generate(
    model: str | Path, prompt: str | Sequence[str], register_path: str | Path | None = None, **settings: Any
) -> str | list[str]:
    """Continues a prompt, or a batch of them, with the model at a path. `settings` are `generation` keys."""
    if register_path:
        import_parts(register_path)
    stored = open_model(model)
    generator = Generator.of(stored, validate(GenerationSettings, settings))
    prompts = [generator.encode(text) for text in ([prompt] if isinstance(prompt, str) else prompt)]
    texts = generator.complete(instantiate(stored), prompts)
    return texts[0] if isinstance(prompt, str) else texts


def printable(text: str, encoding: str | None = None) -> str:
    """Escapes the control characters other than newline, return and tab, so that a model cannot drive a terminal."""
    escaped = _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)
    return escaped.encode(encoding or "utf-8", "backslashreplace").decode(encoding or "utf-8")


def show_texts(texts: Sequence[str]) -> None:
    """Prints the texts, with a numbered rule before each where there are several."""
    for number, text in enumerate(texts, 1):
        if len(texts) > 1:
            print(f"--- {number} of {len(texts)} ---")
        print(printable(text, sys.stdout.encoding))


def choose_window(strategy: ContextStrategy, model: Architecture, stream_length: int | None = None) -> Window | None:
    """Past the length that it was trained on, a model loses its way unless it forgets by itself."""
    trained_length = stream_length or model.seq_length
    if strategy.type == "infinite" or (strategy.type == "auto" and model.forgets_within(trained_length)):
        return None
    if strategy.type == "sliding":
        return Window(strategy.window or model.seq_length)
    size = strategy.window or trained_length
    return Window(size, stride=max(size // 2, 1))


class Generator:
    """The rules of generation. It needs no model until `stream`, so a bad prompt is refused before one is built."""

    def __init__(
        self,
        model: Architecture,
        tokenizer: Tokenizer,
        settings: GenerationSettings,
        seed: int = 0,
        stream_length: int | None = None,
    ) -> None:
        """`stream_length` is that of a model that was trained with carried state."""
        assert model.vocab_size
        self._settings, self._model_vocabulary = settings, model.vocab_size
        self._seed = seed if settings.seed is None else settings.seed
        self._window = choose_window(settings.context_strategy, model, stream_length)
        self._encoder, self._decoder = (
            build_tokenizer(own, model.vocab_size) if own else tokenizer
            for own in (settings.prompt_tokenizer, settings.decode_tokenizer)
        )
        self._eos_id = tokenizer.eos_id if self._decoder.eos_id is None else self._decoder.eos_id
        self._choices = min(model.vocab_size, self._decoder.vocab_size)  # a padded vocabulary's spare ids mean nothing
        if settings.output_format == "token_ids":
            self._decoder = PretokenizedTokenizer(model.vocab_size)
        elif settings.output_format == "decoded_text" and self._decoder.kind == "pretokenized":
            raise DragonError("output_format is decoded_text, but this model has ids only. Name a decode_tokenizer.")
        if settings.max_chars and self._decoder.kind != "pretokenized":
            self._eos_id = None

    @classmethod
    def of(cls, stored: StoredModel, settings: GenerationSettings) -> "Generator":
        return cls(stored.settings, tokenizer_of(stored), settings, stream_length=stored.stream_length)

    def encode(self, prompt: str) -> list[int]:
        try:
            encoded = self._encoder.encode(prompt)
        except DataError as error:
            fix = " Name it with --tokenizer, or as prompt_tokenizer." if self._encoder.kind == "pretokenized" else ""
            raise DragonError(f"In the prompt, {error}{fix}") from None
        ids = encoded.tolist()
        if not ids:
            raise DragonError(f"The prompt {prompt!r} gives no tokens. Give at least one.")
        if loss := self._encoder.loss(prompt, encoded):
            logger.warning("The tokenizer changes the prompt: %s", loss)
        if self._window and len(ids) > self._window.size and self._settings.context_strategy.type == "auto":
            logger.warning(
                "The prompt has %d tokens, and the model sees the last %d: it was trained on no more",
                *(len(ids), self._window.size),
            )
        if max(ids) >= self._model_vocabulary:
            raise DragonError(
                f"The prompt holds token id {max(ids)}, but the model has {self._model_vocabulary} ids. "
                "Use the tokenizer that it was trained with."
            )
        return ids

    def stream(
        self, model: "LanguageModel", prompts: Sequence[Sequence[int]], first_index: int = 0
    ) -> Iterator[tuple[int, str]]:
        """Yields (row, text) as the text comes, each row's prompt first. Row i draws as prompt `first_index + i`."""
        rows = [_Transcript(self._decoder, self._settings, self._eos_id) for _ in prompts]
        for index, (row, prompt) in enumerate(zip(rows, prompts, strict=True)):
            yield index, row.begin(prompt)
        samplers = [Sampler(self._settings, self._seed, first_index + i, self._choices) for i in range(len(rows))]
        tokens = continue_rows(model, prompts, samplers, self._window)
        while not all(row.finished for row in rows):
            for index, (row, token) in enumerate(zip(rows, next(tokens), strict=True)):
                if not row.finished and (text := row.push(token)):
                    yield index, text

    def complete(
        self, model: "LanguageModel", prompts: Sequence[Sequence[int]], batch_size: int | None = None
    ) -> list[str]:
        """Each prompt with its continuation. The texts do not depend on `batch_size`."""
        pieces: list[list[str]] = [[] for _ in prompts]
        size = batch_size or max(len(prompts), 1)
        for first in range(0, len(prompts), size):
            for row, text in self.stream(model, prompts[first : first + size], first):
                pieces[first + row].append(text)
        return ["".join(row) for row in pieces]


class _Transcript:
    """One row's text, and when it ends."""

    def __init__(self, tokenizer: Tokenizer, settings: GenerationSettings, eos_id: int | None) -> None:
        self._decoder, self._eos_id = tokenizer.stream_decoder(), eos_id
        self._tokens_left, self._chars_left = settings.max_tokens or np.inf, settings.max_chars
        self._silent_tokens = 0
        self.finished = False

    def begin(self, prompt: Sequence[int]) -> str:
        return "".join(map(self._decoder.push, prompt))

    def push(self, token: int) -> str:
        text = "" if token == self._eos_id else self._decoder.push(token)
        self._tokens_left -= 1
        self._silent_tokens = 0 if text else self._silent_tokens + 1
        is_stuck = self._tokens_left == np.inf and self._silent_tokens == _MAX_SILENT_TOKENS
        self.finished = token == self._eos_id or self._tokens_left == 0 or is_stuck
        if self.finished:
            text += self._decoder.flush()
        if self._chars_left is not None:
            text = text[: self._chars_left]
            self._chars_left -= len(text)
            self.finished |= self._chars_left == 0
        return text
