"""Latent fan-out, fast steps and the three extra memories. Their Cells are in `model/bdh/variants/`."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from dragon_ms.config.loader.section import (
    BadKey,
    Count,
    Fraction,
    Natural,
    NonNegative,
    Positive,
    Text,
)
from dragon_ms.config.model.core import CoreSettings, LayerVariant, Variant
from dragon_ms.config.model.specs import StateSpec
from dragon_ms.errors import ConfigError

_NO_ORDER = "the model defines no order for the recurrence and a memory of windows"
_LOOP = (
    "the recurrence is a loop over windows, which MindSpore's partitioner cannot slice; "
    "train whole replicas, with parallel.parallel_mode: data_parallel"
)
_WINDOWS = "a window's state would have to pass from each segment to the next"


class Fanout(Variant):
    """The earlier layers use only the first of each head's neurons."""

    smallest_key: ClassVar[str]

    @abstractmethod
    def total(self, settings: CoreSettings, layer: int) -> int:
        """A layer's neurons."""

    def layers(self, n_layer: int) -> range:
        return range(n_layer)

    def block_changes(self, settings: CoreSettings, layer: int) -> dict[str, Any]:
        return {"latent_total": self.total(settings, layer)}

    def check(self, settings: CoreSettings) -> None:
        key, quantum = self.smallest_key, math.lcm(settings.n_embd, settings.n_head)
        if (total := getattr(self, key)) > settings.latent_total:
            raise BadKey(key, f"is {total}, more than the model's {settings.latent_total} neurons (latent_total)")
        if total % quantum:
            raise BadKey(key, f"is {total}, not a multiple of {quantum}, which both n_embd and n_head divide")
        for layer in range(settings.n_layer):
            if (neurons := self.total(settings, layer) // settings.n_head) % settings.memory.neuron_multiple(settings):
                raise BadKey(key, f"gives a layer {neurons} neurons a head, but rope rotates pairs")

    def merge_obstacle(self) -> str:
        return "under latent_fanout_schedule the early layers would use the first model's neurons only"

    def shrink(self, settings: CoreSettings, model: dict[str, Any], key: str) -> None:
        """The same layers are narrow, at half the neurons."""
        wide = sum(self.total(settings, layer) == settings.latent_total for layer in range(settings.n_layer))
        model[key] = {"type": "late_layer", "base_latent_total": model["latent_total"], "last_layers": wide}
        model["latent_total"] *= 2


class LateLayerFanout(Fanout):
    """Only the last layers use all neurons."""

    smallest_key = "base_latent_total"

    type: Literal["late_layer"]
    """The schedule."""
    base_latent_total: Count
    """Neurons of the earlier layers."""
    last_layers: Count
    """Layers at the end that use all neurons."""

    def total(self, settings: CoreSettings, layer: int) -> int:
        return settings.latent_total if layer >= settings.n_layer - self.last_layers else self.base_latent_total


class GeometricFanout(Fanout):
    """The number of neurons grows by the same factor from each layer to the next."""

    smallest_key = "min_latent_total"

    type: Literal["geometric"]
    """The schedule."""
    min_latent_total: Count
    """Neurons of the first layer."""

    def total(self, settings: CoreSettings, layer: int) -> int:
        """Moved to the nearest multiple of both `n_embd` and `n_head`, ties downward."""
        if settings.n_layer == 1:
            return settings.latent_total
        least, quantum = self.min_latent_total, math.lcm(settings.n_embd, settings.n_head)
        exact = round(least * (settings.latent_total / least) ** (layer / (settings.n_layer - 1)))
        return (exact + (quantum - 1) // 2) // quantum * quantum


FanoutSchedule = Annotated[LateLayerFanout | GeometricFanout, Field(discriminator="type")]


class FastSteps(Variant):
    """Each token passes through the whole stack `count` times. Its key holds the bare number."""

    conflicts: ClassVar = {"pipeline_stage": "a pipeline takes each token through its stages once"}
    hides_activity = True

    count: Count

    def layers(self, n_layer: int) -> range:
        return range(n_layer if self.count > 1 else 0)


class YNeuronRecurrence(LayerVariant):
    """Neurons that passed the gate excite themselves at later tokens."""

    conflicts: ClassVar = {
        **dict.fromkeys(("clocked_slow_memory", "summary_memory"), _NO_ORDER),
        **dict.fromkeys(("model_parallel", "context_parallel", "pipeline_stage", "semi_auto_parallel"), _LOOP),
        "quant": "the recurrence reads y, which the quantised operators keep to themselves",
        "rho": "a rounded rho passes no gradient, and the recurrence stores it after each window",
    }
    hides_activity, replaces_block = True, True
    growth_obstacle = "under y_neuron_recurrence the new neurons' y would reach the memory"

    carry_in_scale: NonNegative = 0.125
    """Factor on the state where it is added to x."""
    chunk_tokens: Count = 1
    """Tokens in a window; the last one's y updates the state."""
    state_decay: Fraction = 0.5
    """Share of the state that an update keeps."""
    state_update_scale: Positive = 1.0
    """Factor on y in an update."""
    state_rms_cap: Positive | None = 1.0
    """Cap on the root mean square of each head's state; null for none."""

    def state(self, block: CoreSettings, views: int) -> tuple[StateSpec, ...]:
        sizes = {"heads": block.n_head, "latent_per_head": block.latent_per_head}
        return (StateSpec("y_neuron_state", sizes, "bhn", views),)


def _vectors(name: str, views: int, **size: int) -> StateSpec:
    return StateSpec(name, {"streams": views, "time": 1, **size}, "b___", row_axis="batch")


class ClockedSlowMemory(LayerVariant):
    """Layers that run once a window, on its mean, instead of once a token."""

    conflicts: ClassVar = {"context_parallel": _WINDOWS}

    chunk_tokens: Count = 4
    """Tokens in a window."""
    residual_scale: Positive = 1.0
    """Factor on the last window's result where it is added to each token."""

    def state(self, block: CoreSettings, views: int) -> tuple[StateSpec, ...]:
        return tuple(_vectors(f"clocked_slow_{name}", views, dense_dim=block.n_embd) for name in ("hidden", "sum"))

    def block_changes(self, settings: CoreSettings, layer: int) -> dict[str, Any]:
        return {"seq_length": math.ceil(settings.seq_length / self.chunk_tokens)}


class SummaryMemory(LayerVariant):
    """A running mean of past windows that is added to a layer's input."""

    conflicts: ClassVar = {"context_parallel": _WINDOWS}

    chunk_tokens: Count = 32
    """Tokens in a window."""
    residual_scale: Positive = 0.25
    """Factor on the summary where it is added to each token."""
    state_decay: Fraction = 0.75
    """Share of the summary that a write keeps."""
    state_update_scale: Positive = 0.5
    """Factor on the window's mean in a write."""
    surprise_gate_threshold: NonNegative = 0.0
    """Only a window whose mean is further than this from the summary is written; 0 writes all."""
    surprise_gate_sharpness: Positive = 8.0
    """How quickly the gate opens above its threshold."""
    write_trigger_text: Annotated[Text, Field(min_length=1)] | None = None
    """Only a window in which this text ends is written; its tokens replace `write_trigger_token_ids`."""
    write_trigger_token_ids: Annotated[tuple[Natural, ...], Field(min_length=1)] | None = None
    """The same as token ids."""

    @property
    def trigger(self) -> tuple[int, ...]:
        """The tokens that make it write; none if every window does."""
        if self.write_trigger_text and not self.write_trigger_token_ids:
            raise ConfigError(
                "summary_memory.write_trigger_text is set, and there is no tokenizer here to encode it. "
                "Set write_trigger_token_ids instead."
            )
        return self.write_trigger_token_ids or ()

    @property
    def reads_token_ids(self) -> bool:
        return bool(self.write_trigger_token_ids)

    def state(self, block: CoreSettings, views: int) -> tuple[StateSpec, ...]:
        specs = [_vectors(f"summary_memory_{name}", views, dense_dim=block.n_embd) for name in ("hidden", "sum")]
        if self.trigger:
            specs.append(_vectors("summary_memory_matches", views, count=1))
        if len(self.trigger) > 1:
            specs.append(_vectors("summary_memory_tokens", views, tokens=len(self.trigger) - 1))
        return tuple(specs)

    def check(self, settings: CoreSettings) -> None:
        last, vocabulary = max(self.write_trigger_token_ids or (0,)), settings.vocab_size
        if vocabulary and last >= vocabulary:
            raise BadKey("write_trigger_token_ids", f"holds {last}, which is outside the vocabulary of {vocabulary}")

    def shrink(self, settings: CoreSettings, model: dict[str, Any], key: str) -> None:
        if self.write_trigger_token_ids:
            model[key] |= {"write_trigger_text": None, "write_trigger_token_ids": [1]}

    def with_token_ids(self, encode: Callable[[str], Sequence[int]]) -> "SummaryMemory":
        if not self.write_trigger_text:
            return self
        if not (token_ids := tuple(map(int, encode(self.write_trigger_text)))):
            raise ConfigError(f"summary_memory.write_trigger_text {self.write_trigger_text!r} gives no tokens.")
        return self.replace(write_trigger_token_ids=token_ids)

    def uncompared(self) -> Iterator[str]:
        yield from self.unused()
        if self.write_trigger_text:  # its ids are filled in only once there is a tokenizer
            yield "write_trigger_token_ids"

    def unused(self) -> Iterator[str]:
        yield from super().unused()
        if self.enabled and not self.surprise_gate_threshold:
            yield "surprise_gate_sharpness"
