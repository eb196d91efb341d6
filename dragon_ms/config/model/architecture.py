"""What the settings of every architecture have, and all that the trainer asks of them."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import Field

from dragon_ms.config import dialects
from dragon_ms.config.loader.section import Count, Section, flatten, spelled

if TYPE_CHECKING:
    from dragon_ms.config.job import Config

ComputeDtype = Literal["float32", "bfloat16", "float16"]
LayerCount = Annotated[Count, Field(le=4096)]  # layers are listed one by one before a model's size is known
ArchitectureT = TypeVar("ArchitectureT", bound="Architecture")


class Architecture(Section, dialect=dialects.ANY_ARCHITECTURE):
    """Everything that defines a model. A checkpoint and an export store it."""

    execution_keys: ClassVar[tuple[str, ...]] = ("fused_kernels", "offset", "pp_interleave_num")
    """They choose how the function is computed, or restate another key; a run may be resumed with other values."""
    splits_vocabulary: ClassVar[bool] = False
    """Whether model parallelism splits its embedding and head where `vocab_emb_dp` is unset."""

    model_type: str
    """The architecture."""
    n_layer: LayerCount = 6
    """Layers."""
    n_embd: Count = 256
    """Width of the residual stream."""
    n_head: Count = 4
    """Heads."""
    vocab_size: Count | None = None
    """Rows of the embedding. Unset: the tokenizer's size."""
    seq_length: Count = 256
    """Tokens in a training sample. By default it also bounds the context in generation, unless the memory decays."""
    fused_kernels: Literal["auto"] | bool = "auto"
    """`auto` uses the fast operators where they exist, `true` fails without them, `false` never uses them."""
    compute_dtype: Annotated[ComputeDtype, spelled(fp32="float32", bf16="bfloat16", fp16="float16")] = "float32"
    """Precision of the matrix products. Master weights and state stay float32."""
    pp_interleave_num: Count = 1
    """Chunks of layers on each pipeline stage; it needs `parallel.pipeline_config.pipeline_interleave`."""
    offset: int | tuple[int, ...] | tuple[tuple[int, ...], ...] = 0
    """Layers added to each pipeline stage's, or each chunk's, even share."""

    @property
    def variants(self) -> tuple[str, ...]:
        """The keys that make this more than the plain model."""
        return ()

    @property
    def inner_width(self) -> int:
        """The values that a layer makes of each token, at its widest."""
        raise NotImplementedError

    @property
    def layers_read_tokens(self) -> bool:
        """Whether a layer looks at the token ids, so that every stage of a pipeline needs them."""
        return False

    @property
    def most_copies(self) -> tuple[int, int]:
        """The most copies that a layer makes of each row, and of each token."""
        return 1, 1

    @property
    def has_default_memory(self) -> bool:
        """Whether it has a `sequence_kernel`, left at its default."""
        return False

    def describe(self) -> str:
        """The model's shape, for a log."""
        return f"{self.n_layer} layers, width {self.n_embd}, {self.n_head} heads"

    def with_trigger(self: ArchitectureT, encode: Callable[[str], Sequence[int]]) -> ArchitectureT:
        """A copy in which each text among the settings has its token ids."""
        return self

    def without_dropout(self: ArchitectureT) -> ArchitectureT:
        return self

    def check_job(self, config: "Config") -> None:
        """Raises a BadKey where the rest of a file asks for what this model cannot do."""

    @property
    def fast_steps(self) -> int:
        """How often a token passes through the layers."""
        return 1

    def split_faults(self, ways: int, by_heads: bool) -> Iterator[str]:
        """Why `model_parallel` cannot split this model so many ways."""
        raise NotImplementedError

    def differences(self, other: "Architecture") -> dict[str, tuple[Any, Any]]:
        """Dotted keys that would give other results, each with our value and the other's."""
        if self.model_type != other.model_type:
            return {"model_type": (self.model_type, other.model_type)}
        skipped = {*self.execution_keys, *(self._idle_keys() & other._idle_keys())}
        ours, theirs = dict(flatten(self.to_mapping())), dict(flatten(other.to_mapping()))
        pairs = {key: (ours.get(key), theirs.get(key)) for key in ours | theirs if key not in skipped}
        return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}

    def _idle_keys(self) -> set[str]:
        return set(self.unused())
