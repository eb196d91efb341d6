"""`parallel_config`, `parallel` and `recompute_config`: how a job is laid over devices, with MindFormers' meanings."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from dragon_ms.config import dialects
from dragon_ms.config.loader.section import BadKey, Count, Natural, Section

Communication = Literal["activation_tensor", "block_residual_cache"]
TransportDtype = Annotated[Literal["auto", "fp32", "bf16", "f16"], dialects.TRANSPORT_DTYPES]


class PipelineCache(Section):
    """Only `transport_dtype` acts: `communication: block_residual_cache` alone decides what is sent."""

    enabled: bool = False
    """Without further effect; it needs `communication: block_residual_cache`."""
    policy: Literal["disabled", "resident_block_summaries"] = "disabled"
    """Without effect: a stage that holds several chunks receives the summaries for each."""
    reuse_across_backward: bool = True
    """Without effect: the backward pass sends gradients, which no stored value can replace."""
    max_inflight_microbatches: Count = 1
    """Without effect: a summary is kept for its micro-batch's backward pass in any case."""
    eviction: Literal["step_boundary"] = "step_boundary"
    """Nothing is kept from one step to the next."""
    transport_dtype: TransportDtype = "auto"
    """The type in which stages send activations and their gradients, with or without the cache; `auto` is float32."""

    def unused(self) -> tuple[str, ...]:
        return "enabled", "reuse_across_backward", "max_inflight_microbatches", "policy"


LayerCounts = bool | tuple[Natural, ...] | tuple[tuple[Natural, ...], ...]


class ParallelConfig(Section, dialect=dialects.PARALLEL_CONFIG):
    """The sizes of the device mesh. Their product is the number of workers."""

    data_parallel: Count = 1
    """Replicas, each with its own rows of the global batch."""
    model_parallel: Count = 1
    """Ranks that share one replica's neurons."""
    model_parallel_axis: Literal["neurons", "heads"] = "neurons"
    """Whether they split each head's neurons, or take whole heads."""
    context_parallel: Count = 1
    """Ranks that share each sequence."""
    pipeline_stage: Count = 1
    """Pipeline stages."""
    micro_batch_num: Count = 1
    """Micro-batches in a step of a pipeline."""
    use_seq_parallel: bool = False
    """Splits the norms and the residual stream by token over the model-parallel ranks."""
    vocab_emb_dp: bool = True
    """False splits the embedding and the head by vocabulary over the model ranks. Unset, a Transformer does."""


class PipelineConfig(Section):
    """The pipeline's schedule."""

    pipeline_interleave: bool = False
    """Gives each stage `pp_interleave_num` chunks of layers."""
    pipeline_scheduler: Literal["1f1b", "gpipe", "seqpipe", "seqvpp", "seqsmartvpp"] = "1f1b"
    """MindSpore's scheduler."""
    communication: Communication = "activation_tensor"
    """What stages send of an attention residual's history: all of it, or only what later layers read."""
    cache: PipelineCache = Field(default_factory=PipelineCache)
    """What stages keep, and the type in which they send."""

    @classmethod
    def prepare(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("pipeline_scheduler") == "zero_bubble_v":
            raise BadKey(
                "pipeline_scheduler",
                "is zero_bubble_v, which MindSpore cannot apply to shared, batched weights; use 1f1b or seqpipe",
            )
        return given


class ParallelOptimizerConfig(Section):
    """How optimizer state is split over replicas."""

    gradient_accumulation_shard: bool = False
    """Splits the accumulated gradients as well."""
    parallel_optimizer_threshold: Natural = 64
    """Weights below this many KiB are not split."""
    optimizer_weight_shard_size: int = -1
    """The most ranks that share one copy; -1 for all replicas. Fewer do where that many do not divide the weights."""


class ParallelSettings(Section, dialect=dialects.PARALLEL):
    """MindSpore's parallel context."""

    parallel_mode: Annotated[
        Literal["data_parallel", "semi_auto_parallel"], BeforeValidator(dialects.name_parallel_mode)
    ] = "semi_auto_parallel"
    """0 or `data_parallel`; 1 or `semi_auto_parallel`."""
    enable_parallel_optimizer: bool = False
    """Splits weights and optimizer state over the replicas."""
    parallel_optimizer_config: ParallelOptimizerConfig = Field(default_factory=ParallelOptimizerConfig)
    """How they are split."""
    pipeline_config: PipelineConfig = Field(default_factory=PipelineConfig)
    """The pipeline's schedule."""


class RecomputeConfig(Section, dialect=dialects.RECOMPUTE_CONFIG):
    """Activations that are computed again in the backward pass instead of kept."""

    recompute: LayerCounts = False
    """Whole layers: all, a count for each stage, or a count for each chunk of each stage."""
    select_recompute: LayerCounts = False
    """The same, for a layer's cheap, wide activations only."""
