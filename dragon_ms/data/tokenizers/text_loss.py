"""What a tokenizer loses of a text."""

import json
from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path

from dragon_ms.errors import DataError
from dragon_ms.files.durable import write_whole

MAX_TEXT_LOSS = 0.1
_SHOWN_CHARS = 24
_FILE = "text_loss.json"


@dataclass(frozen=True)
class TextLoss:
    tokens: int = 0
    unknown_tokens: int = 0
    characters: int = 0
    lost_characters: int = 0
    """Those that decoding does not give back: unknown, dropped, folded or normalised."""
    example: str = ""

    @classmethod
    def of_round_trip(cls, text: str, decoded: str, tokens: int, unknown_tokens: int) -> "TextLoss":
        lost = 0 if decoded.endswith(text) else (Counter(text) - Counter(decoded)).total()
        if not lost:
            return cls(tokens, unknown_tokens, len(text))
        first = next(
            (i for i, (ours, theirs) in enumerate(zip(text, decoded, strict=False)) if ours != theirs), len(decoded)
        )
        start = max(first - _SHOWN_CHARS // 4, 0)
        shown = slice(start, start + _SHOWN_CHARS)
        return cls(tokens, unknown_tokens, len(text), lost, f"{text[shown]!r} comes back as {decoded[shown]!r}")

    @classmethod
    def recorded_in(cls, folder: Path) -> "TextLoss":
        """What `record` has left in a corpus's tokenizer folder. Other tools' corpora have none."""
        try:
            return cls(**json.loads((folder / _FILE).read_bytes()))
        except (OSError, ValueError, TypeError):
            return cls()

    def record(self, folder: Path) -> None:
        write_whole(folder / _FILE, json.dumps(asdict(self)) + "\n")

    def __add__(self, other: "TextLoss") -> "TextLoss":
        return TextLoss(
            self.tokens + other.tokens,
            self.unknown_tokens + other.unknown_tokens,
            self.characters + other.characters,
            self.lost_characters + other.lost_characters,
            self.example or other.example,
        )

    def __bool__(self) -> bool:
        return bool(self.unknown_tokens or self.lost_characters)

    def __str__(self) -> str:
        return "; ".join(filter(None, (self.describe_unknown(), self.describe_lost()))) or "none"

    @property
    def share(self) -> float:
        return max(self.unknown_tokens / max(self.tokens, 1), self.lost_characters / max(self.characters, 1))

    def describe_unknown(self) -> str:
        return f"{_part(self.unknown_tokens, self.tokens, 'tokens')} are unknown" if self.unknown_tokens else ""

    def describe_lost(self) -> str:
        if not self.lost_characters:
            return ""
        part = _part(self.lost_characters, self.characters, "characters")
        return f"{part} do not survive a round trip" + (f": {self.example}" if self.example else "")

    def check(self, name: object, limit: float = MAX_TEXT_LOSS) -> None:
        if self.share > limit:
            raise DataError(
                f"The tokenizer loses more than {100 * limit:g}% of {name}: {self}.\n"
                "Use one that fits the text: byte loses nothing, nor does one that `dragon tokenizer` trains on it. "
                "To accept the loss, pass --max-text-loss 1, or in a job set data_loader.max_text_loss to 1."
            )


def _part(count: int, whole: int, unit: str) -> str:
    return f"{count:,} of {whole:,} {unit} ({100 * count / whole:.3g}%)"
