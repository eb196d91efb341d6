"""Residual connectors: what stands between one layer and the next. Their Cells are in `model/bdh/variants/`."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import AfterValidator, Field, model_validator

from dragon_ms.config import dialects
from dragon_ms.config.loader.section import BadKey, Count, Natural, Positive
from dragon_ms.config.model.core import CoreSettings, LayerVariant
from dragon_ms.config.model.specs import WeightSpec, filled

ConnectorName = Literal["vanilla", "mhc", "attention_residual", "block_attention_residual"]
DropoutRate = Annotated[float, Field(ge=0, lt=1)]

_OFF, _ON = -8.0, 2.0  # logits
_NEARLY_SHUT = -4.59512  # the logit of 0.01


class Connector(LayerVariant):
    """`residual_connector` chooses one. Its first layer takes a plain z, and its last gives one."""

    stream_axes: ClassVar[str] = "bs_"
    """Of what passes between its layers."""


def _as_residual_modules(specs: dict[str, WeightSpec]) -> dict[str, WeightSpec]:
    return {name: replace(spec, group="residual_modules") for name, spec in specs.items()}


class HyperConnections(Connector):
    """Manifold-constrained hyper-connections: several residual streams that each layer mixes."""

    stream_axes = "b___"  # [B, T, streams, D]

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

    def weights(self, settings: CoreSettings) -> dict[str, WeightSpec]:
        streams, width, first = self.num_streams, settings.n_embd, self.layers(settings.n_layer).start
        stay = np.where(np.eye(streams), 0, _OFF)
        one_stream = filled((self.views, streams), "__", np.where(np.arange(streams) == first % streams, _ON, _OFF))
        specs = {"h_pre_logits": one_stream}
        if self.add_branch_out_to_residual:
            specs["h_post_logits"] = one_stream
            if not self.is_dynamic:
                specs["h_res_logits"] = filled(stay.shape, "__", stay)
        if self.is_dynamic:
            for name, bias in {"alpha": np.zeros(streams), "beta": np.zeros(streams), "carry": stay.ravel()}.items():
                specs[f"{name}_weight"] = WeightSpec((streams * width, bias.size), "__", lambda _: 0)
                specs[f"{name}_bias"] = filled(bias.shape, "_", bias)
                specs[f"{name}_dynamic_gate"] = filled((1,), "_", _NEARLY_SHUT)
            if streams > 1:
                spread = np.outer((np.arange(streams) - (streams - 1) / 2) / streams, np.arange(width) % 7 / 6 - 0.5)
                specs["stream_bootstrap_bias"] = filled(spread.shape, "__", 0.001 * spread)
        return _as_residual_modules(specs)

    def flops_per_token(self, settings: CoreSettings, layer: int) -> int:
        streams = self.num_streams
        return 2 * settings.n_embd * streams * (streams + 2 * self.views) * (1 + streams * self.is_dynamic)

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


@dataclass(frozen=True)
class History:
    """Which of the earlier layers' contributions an attention residual sees.

    Entry 0 is the embedding, and entry i is what layer i - 1 added to the stream. Layer l has entries 0 to l, and
    their sum is its input. A span is a range of entries, and stands for their sum.
    """

    recent: int | None  # entries that are seen one by one; None for all
    block_size: int = 1
    block_count: int | None = 0  # blocks of older entries that are seen; None for all

    def _older(self, layer: int) -> int:
        return max(layer + 1 - self.recent, 0) if self.recent else 0

    def blocks(self, layer: int) -> list[range]:
        older = self._older(layer)
        blocks = [range(start, min(start + self.block_size, older)) for start in range(0, older, self.block_size)]
        return blocks if self.block_count is None else blocks[max(len(blocks) - self.block_count, 0) :]

    def candidates(self, layer: int) -> list[range]:
        """The spans that `layer` attends to, oldest first. Later layers need nothing else of its history."""
        return self.blocks(layer) + entries(self._older(layer), layer + 1)


def entries(start: int, stop: int) -> list[range]:
    return [range(index, index + 1) for index in range(start, stop)]


class DepthAttention(Connector):
    """What both kinds of attention over earlier layers share."""

    num_heads: Count = 4
    """Heads; they must divide `n_embd`, and are capped at it."""
    dropout: DropoutRate = 0.0
    """Dropout rate on the attention's output."""
    recency_bias: float = 2.0
    """Subtracted from a candidate's score for each later candidate."""

    @property
    @abstractmethod
    def history(self) -> History: ...

    @property
    def projects_summaries(self) -> bool:
        return False

    def heads(self, width: int) -> int:
        return min(self.num_heads, width)

    def wrapped_layers(self, n_layer: int) -> range:
        """The earlier layers too add to the history."""
        return range(n_layer)

    def weights(self, settings: CoreSettings) -> dict[str, WeightSpec]:
        width, heads = settings.n_embd, self.heads(settings.n_embd)
        identity = WeightSpec((width, width), "__", lambda _: np.eye(width))
        specs = {"query": filled((heads, width // heads), "__", 0), "mix_gate": filled((1,), "_", 0)}
        specs |= {"key_proj": identity, "value_proj": identity, "out_proj": replace(identity, muon=True)}
        return _as_residual_modules(specs | {"summary_proj": identity} if self.projects_summaries else specs)

    def flops_per_token(self, settings: CoreSettings, layer: int) -> int:
        candidates, summaries = len(self.history.candidates(layer)), len(self.history.blocks(layer))
        products = 2 * candidates + 1 + summaries * self.projects_summaries
        return 2 * settings.n_embd**2 * products if candidates > 1 else 0

    def check(self, settings: CoreSettings) -> None:
        if settings.n_embd % self.heads(settings.n_embd):
            raise BadKey("num_heads", f"is {self.num_heads}, which does not divide n_embd ({settings.n_embd})")

    def shrink(self, settings: CoreSettings, model: dict[str, Any], key: str) -> None:
        model[key]["num_heads"] = math.gcd(self.num_heads, model["n_embd"])


class AttentionResidual(DepthAttention):
    """Each token attends to what the earlier layers added to it."""

    history_window: Count | None = None
    """Earlier layers that a layer sees. Unset: all."""

    @property
    def history(self) -> History:
        return History(self.history_window)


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

    @property
    def history(self) -> History:
        size = self.layers_per_block
        return History(self.intra_block_history_window or size, size, self.block_history_window)

    @property
    def projects_summaries(self) -> bool:
        return self.summary_mode == "learned_projection"
