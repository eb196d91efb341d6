"""`model.model_config` with `model_type: telechat3`: the Transformer baseline."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import BeforeValidator, Field, model_validator

from dragon_ms.config import dialects
from dragon_ms.config.loader.section import BadKey, Count, Positive
from dragon_ms.config.model.architecture import Architecture

if TYPE_CHECKING:
    from dragon_ms.config.job import Config

_UNIT_MULTIPLE = 16
_TRUE = (True, "true", "True", "auto")  # the key changes no result, so no value of it is refused


class TransformerSettings(Architecture, dialect=dialects.TRANSFORMER):
    """A Llama-style Transformer: grouped-query attention, SwiGLU, RMSNorm and RoPE."""

    execution_keys = (*Architecture.execution_keys, "hidden_act", "use_flash_attention")
    splits_vocabulary = True

    model_type: Literal["telechat3"]
    """The architecture."""
    num_key_value_heads: Count = Field(default_factory=lambda given: given["n_head"])
    """Groups of query heads that share keys and values. Unset: one for each head."""
    head_dim: Count = Field(default_factory=lambda given: max(given["n_embd"] // given["n_head"], 1))
    """Width of a head. Unset: `n_embd` / `n_head`."""
    intermediate_size: Count = Field(
        default_factory=lambda given: _UNIT_MULTIPLE * math.ceil(8 * given["n_embd"] / 3 / _UNIT_MULTIPLE)
    )
    """Units of the feed-forward network. Unset: 8/3 x `n_embd`, rounded up to a multiple of 16."""
    hidden_act: Literal["swiglu", "silu"] = "swiglu"
    """The feed-forward network's gate; both names mean SwiGLU."""
    max_position_embeddings: Count = Field(default_factory=lambda given: given["seq_length"])
    """The tokens that attention sees and the cache holds. Past that, the window slides. Unset: `seq_length`."""
    rms_norm_eps: Positive = 1e-5
    """Added under each norm's root."""
    rope_theta: Positive = 10000.0
    """Base of RoPE's frequencies."""
    use_flash_attention: Annotated[bool, BeforeValidator(lambda value: value in _TRUE)] = False
    """Keeps no score matrices: the backward pass makes them again, a layer at a time."""
    initializer_range: Positive = 0.02
    """Standard deviation of the first weights; over sqrt(2 x `n_layer`) for those that write to the stream."""

    @property
    def inner_width(self) -> int:
        return self.intermediate_size

    def describe(self) -> str:
        groups, units = self.num_key_value_heads, self.intermediate_size
        return f"{super().describe()} in {groups} groups, {units:,} feed-forward units, Transformer"

    @model_validator(mode="after")
    def _check_sizes(self) -> "TransformerSettings":
        if "head_dim" not in self.model_fields_set and self.n_embd % self.n_head:
            raise BadKey("n_head", f"is {self.n_head}, which does not divide n_embd ({self.n_embd}); or set head_dim")
        if self.n_head % self.num_key_value_heads:
            problem = f"is {self.num_key_value_heads}, which does not divide the {self.n_head} heads"
            raise BadKey("num_key_value_heads", problem)
        if self.head_dim % 2:
            raise BadKey("head_dim", f"is {self.head_dim}, but RoPE rotates pairs")
        if self.max_position_embeddings < self.seq_length:
            problem = f"is {self.max_position_embeddings}, less than a sample (seq_length is {self.seq_length})"
            problem += "; raise it, in a fine-tune too, which would otherwise keep its parent's"
            raise BadKey("max_position_embeddings", problem)
        return self

    def check_job(self, config: "Config") -> None:
        training = config.training
        if training.sequence_kernel_override:
            raise BadKey("training.sequence_kernel_override", "chooses a memory of BDH's, which a Transformer lacks")
        if training.continual_backprop.enabled:
            problem = f"replaces BDH's neurons, which a {self.model_type} model does not have"
            raise BadKey("training.continual_backprop", problem)
        if not config.use_parallel:
            return
        if config.parallel_config.context_parallel > 1:
            problem = "passes a fixed-size state between segments, but a Transformer needs all earlier keys"
            raise BadKey("parallel_config.context_parallel", problem)
        if training.carries_state and config.parallel.parallel_mode != "data_parallel":
            problem = "carries a Transformer's cache only on whole replicas; set parallel.parallel_mode: data_parallel"
            key = "tbptt_chunk_size" if training.tbptt_chunk_size else "tbptt_persist_across_steps"
            raise BadKey(f"training.{key}", problem)

    def split_faults(self, ways: int, by_heads: bool) -> Iterator[str]:
        for key in ("num_key_value_heads", "intermediate_size"):
            if getattr(self, key) % ways:
                yield f"{key} {getattr(self, key)} does not divide by model_parallel {ways}."
