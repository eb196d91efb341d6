"""`parallel.pipeline_config.cache`: burn_dragon's cache keys, and the type in which stages send."""

from typing import Annotated, Literal

from dragon_ms.config.loader.section import Count, Section, spelled

Communication = Literal["activation_tensor", "block_residual_cache"]
TransportDtype = Annotated[
    Literal["auto", "fp32", "bf16", "f16"], spelled(float32="fp32", bfloat16="bf16", float16="f16")
]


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
