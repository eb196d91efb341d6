"""Continues rows of token ids. The model sees two shapes only: a block of prompt, and one token."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from dragon_ms.model.state import State

if TYPE_CHECKING:
    from dragon_ms.model.language_model import LanguageModel

PROMPT_BLOCK = 64
Chooser = Callable[[np.ndarray], int]
"""From one row's logits [V] to its next token."""


class Window(NamedTuple):
    """A token sees at most `size` tokens. A full context is cut and read again, every `stride` tokens."""

    size: int
    stride: int = 1

    def kept(self, generated: int) -> int:
        """What a cut leaves: so much that every row is full again at one step, and a batch shares its readings."""
        return self.size + 1 - self.stride + generated % self.stride


def prefill(model: "LanguageModel", rows: Sequence[Sequence[int]]) -> tuple[np.ndarray, State]:
    """The logits [B, V] after each row's last token, and the state. Padding leaves a shorter row's state alone."""
    state, last_logits = model.initial_state(len(rows)), {}
    for start in range(0, max(map(len, rows)), PROMPT_BLOCK):
        parts = [row[start : start + PROMPT_BLOCK] for row in rows]
        block = np.zeros((len(rows), PROMPT_BLOCK), np.int32)
        for index, part in enumerate(parts):
            block[index, : len(part)] = part
        logits, state = model(block, state, np.array([len(part) for part in parts], np.int32))
        for index, part in enumerate(parts):
            if len(part) and start + len(part) == len(rows[index]):
                last_logits[index] = logits.asnumpy()[index, len(part) - 1].copy()
    return np.stack([last_logits[index] for index in range(len(rows))]), state


def continue_rows(
    model: "LanguageModel", prompts: Sequence[Sequence[int]], choosers: Sequence[Chooser], window: Window | None = None
) -> Iterator[list[int]]:
    """Yields each row's next token, without end.

    A recurrent state cannot forget its oldest token, so a row that outgrows the `window` is read again from nothing.
    """
    seen = [list(prompt[-window.size :] if window else prompt) for prompt in prompts]
    (logits, state), stepper = prefill(model, seen), None
    for generated in itertools.count(1):
        tokens = [choose(row) for choose, row in zip(choosers, logits, strict=True)]
        yield tokens
        if window:
            for row, token in zip(seen, tokens, strict=True):
                row.append(token)
            if max(map(len, seen)) > window.size:
                seen = [row[-window.kept(generated) :] if len(row) > window.size else row for row in seen]
                (logits, state), stepper = prefill(model, seen), None
                continue
        stepper = stepper or model.stepper(state)
        logits = stepper.step(np.array(tokens, np.int32))
