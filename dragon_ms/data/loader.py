"""What the trainer asks of each kind of `data_loader`."""

from abc import ABC, abstractmethod
from typing import Any, Literal, get_args

from dragon_ms.data.samples import Samples

Phase = Literal["train", "valid", "test"]
PHASES: tuple[Phase, ...] = get_args(Phase)
LEAST_VALIDATION_TOKENS = 8192


class Loader(ABC):
    @abstractmethod
    def samples(self, phase: Phase) -> Samples:
        """The samples of a phase. A DataError says why there are none."""

    @abstractmethod
    def streams(self, length: int, rows: int) -> Samples:
        """Training samples of up to `length` tokens, a multiple of the window, for batches of `rows`."""

    @abstractmethod
    def validation(self, is_override: bool, default_tokens: int) -> Samples | None:
        """What a run validates on. All of an `eval_dataset` is held out, so it may offer more than its own split."""

    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """All that the training samples depend on, under names that a user knows. It holds no paths."""

    def losses(self) -> list[str]:
        """Lines for the log on what of the source did not become tokens."""
        return []

    def holds_streams(self, length: int, rows: int) -> bool:
        """Whether there is training data for `rows` different streams of `length` tokens."""
        return True

    def training(self, rows: int) -> Samples:
        """The samples that a run reads in batches of `rows`."""
        return self.samples("train")
