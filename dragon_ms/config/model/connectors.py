"""`model_config`'s tables for the residual connectors: what stands between one layer and the next."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, model_validator

from dragon_ms.config import dialects
from dragon_ms.config.loader.section import BadKey, Count, Natural, Positive
from dragon_ms.config.model.variants import LayerFeature

ConnectorName = Literal["vanilla", "mhc", "attention_residual", "block_attention_residual"]
DropoutRate = Annotated[float, Field(ge=0, lt=1)]


class HyperConnections(LayerFeature):
    """Manifold-constrained hyper-connections: several residual streams that each layer mixes."""

    num_streams: Count = 1
    """Residual streams."""
    num_views: Count = 1
    """Mixtures of the streams that a layer runs on, each with its own memory; one under `dynamic_positive`."""
    coefficient_policy: Literal["static_sinkhorn", "dynamic_positive"] = "static_sinkhorn"
    """Whether the mixing coefficients are the same for all tokens, or follow each token's streams."""
    mhc_iters: Annotated[Natural, AfterValidator(lambda count: max(count, 1))] = 10
    """Sinkhorn iterations; at least 1."""
    mhc_tau: Positive = 0.05
    """Sinkhorn temperature."""
    add_branch_out_to_residual: bool = True
    """False replaces the streams by the layer's outputs."""
    dropout: DropoutRate = 0.0
    """Dropout rate on the merged streams."""

    @property
    def is_dynamic(self) -> bool:
        return self.coefficient_policy == "dynamic_positive"

    @property
    def views(self) -> int:
        return 1 if self.is_dynamic else self.num_views

    def layers(self, n_layer: int) -> range:
        """One stream seen through one view is the plain model."""
        return super().layers(n_layer) if self.num_streams * self.num_views > 1 else range(n_layer, n_layer)

    def unused(self) -> Iterator[str]:
        yield from super().unused()
        if self.enabled and self.num_streams * self.num_views == 1:
            yield from (key for key in HyperConnections.model_fields if key not in ("num_streams", "num_views"))
        elif self.enabled and not self.add_branch_out_to_residual:
            yield from ("mhc_iters", "mhc_tau")

    @model_validator(mode="after")
    def _check_replacement(self) -> "HyperConnections":
        key, streams, views = "add_branch_out_to_residual", self.num_streams, self.num_views
        if self.enabled and not self.add_branch_out_to_residual:
            if self.is_dynamic:
                raise BadKey(key, "is false, which under dynamic_positive would throw the layer's output away")
            if views not in (1, streams):
                raise BadKey(key, f"is false, but {views} views cannot replace {streams} streams; use 1 or {streams}")
        return self


class DepthAttention(LayerFeature):
    """What both kinds of attention over earlier layers share."""

    num_heads: Count = 4
    """Heads; they must divide `n_embd`, and are capped at it."""
    dropout: DropoutRate = 0.0
    """Dropout rate on the attention's output."""
    recency_bias: float = 2.0
    """Subtracted from a candidate's score for each later candidate."""

    def heads(self, width: int) -> int:
        return min(self.num_heads, width)


class AttentionResidual(DepthAttention):
    """Each token attends to what the earlier layers added to it."""

    history_window: Count | None = None
    """Earlier layers that a layer sees. Unset: all."""


class BlockAttentionResidual(DepthAttention, dialect=dialects.BLOCK_ATTENTION_RESIDUAL):
    """The same, with the older layers merged into blocks."""

    layers_per_block: Count = 2
    """Layers that are merged into one summary."""
    intra_block_history_window: Count | None = None
    """Latest layers that are seen one by one. Unset: `layers_per_block`."""
    block_history_window: Count | None = None
    """Summaries that a layer sees. Unset: all."""
    summary_mode: Literal["learned_projection", "mean_pool"] = "learned_projection"
    """Whether a block's mean is multiplied by a learned matrix."""
