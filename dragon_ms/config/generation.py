"""`generation`: how text is sampled."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import Field

from dragon_ms.config.data import TokenizerSettings
from dragon_ms.config.section import Count, Natural, OptionalCount, Positive, Section, Seed, Text

DEFAULT_MAX_TOKENS = 256


class ContextStrategy(Section):
    """How much of the past a generated token sees. A bare name is the type."""

    type: Literal["infinite", "sliding"] = "infinite"
    """`infinite` carries the state on; `sliding` sees the last `window` tokens only."""
    window: Natural = 0
    """Tokens in a sliding window; 0 means `seq_length`."""

    @classmethod
    def prepare(cls, given: Any) -> Any:
        return {"type": given} if isinstance(given, str) else given

    def unused(self) -> Iterable[str]:
        return () if self.type == "sliding" else ("window",)


def _own_tokenizer(given: Any) -> Any:
    """burn_dragon marks the choice with `source`; here a table means a tokenizer of its own."""
    if not isinstance(given, dict):
        return given
    if given.get("source") == "dataset":
        return None
    return {key: value for key, value in given.items() if (key, value) != ("source", "config")}


class GenerationSettings(Section):
    """The sample at the end of training, and `run_mode: predict`."""

    prompt: Text | None = None
    """The text to continue."""
    max_chars: Count | None = None
    """Cap on the generated characters. With it, text goes on past the end-of-document token."""
    max_tokens: OptionalCount = Field(default_factory=lambda given: None if given["max_chars"] else DEFAULT_MAX_TOKENS)
    """New tokens; -1 for no limit. Unset: 256, or no limit where `max_chars` is set."""
    temperature: Positive = 1.0
    """Divides the logits."""
    top_k: Count | None = None
    """Samples among this many likeliest tokens; 1 is greedy."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Samples among the likeliest tokens that together have this probability."""
    seed: Seed | None = None
    """Seed of the sampling. Unset: the run's."""
    context_strategy: ContextStrategy = Field(default_factory=ContextStrategy)
    """How much of the past is seen."""
    prompt_tokenizer: TokenizerSettings | None = None
    """Encodes the prompt in place of the model's own tokenizer."""
    decode_tokenizer: TokenizerSettings | None = None
    """Decodes the output in place of the model's own tokenizer."""
    output_format: Literal["auto", "decoded_text", "token_ids"] = "auto"
    """`auto` prints ids for a pretokenized model, and text otherwise."""
    sample_after_training: bool = True
    """Ends a training run of one process with a sample. Without `prompt` it continues a piece of the data."""

    @classmethod
    def prepare(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {
            key: _own_tokenizer(value) if str(key).endswith("_tokenizer") else value for key, value in given.items()
        }
