"""`model_config`'s tables for latent fan-out and the three extra memories."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from dragon_ms.config.loader.section import Count, Fraction, Natural, NonNegative, Positive, Section, Switched, Text


class LateLayerFanout(Section):
    """Only the last layers use all neurons."""

    type: Literal["late_layer"]
    """The schedule."""
    base_latent_total: Count
    """Neurons of the earlier layers."""
    last_layers: Count
    """Layers at the end that use all neurons."""

    @property
    def smallest(self) -> tuple[str, int]:
        return "base_latent_total", self.base_latent_total

    def totals(self, layers: int, neurons: int, quantum: int) -> tuple[int, ...]:
        return tuple(neurons if i >= layers - self.last_layers else self.base_latent_total for i in range(layers))


class GeometricFanout(Section):
    """The number of neurons grows by the same factor from each layer to the next."""

    type: Literal["geometric"]
    """The schedule."""
    min_latent_total: Count
    """Neurons of the first layer."""

    @property
    def smallest(self) -> tuple[str, int]:
        return "min_latent_total", self.min_latent_total

    def totals(self, layers: int, neurons: int, quantum: int) -> tuple[int, ...]:
        """Each is moved to the nearest multiple of `quantum`, ties downward."""
        if layers == 1:
            return (neurons,)
        least = self.min_latent_total
        exact = (round(least * (neurons / least) ** (i / (layers - 1))) for i in range(layers))
        return tuple((total + (quantum - 1) // 2) // quantum * quantum for total in exact)


FanoutSchedule = Annotated[LateLayerFanout | GeometricFanout, Field(discriminator="type")]


class LayerFeature(Switched):
    """Something that the last layers, or all, may have."""

    last_layers: Count | None = None
    """Layers at the end that have it. Unset: all."""

    def layers(self, n_layer: int) -> range:
        return range(max(n_layer - (self.last_layers or n_layer), 0) if self.enabled else n_layer, n_layer)


class YNeuronRecurrence(LayerFeature):
    """Neurons that passed the gate excite themselves at later tokens."""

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


class ClockedSlowMemory(LayerFeature):
    """Layers that run once a window, on its mean, instead of once a token."""

    chunk_tokens: Count = 4
    """Tokens in a window."""
    residual_scale: Positive = 1.0
    """Factor on the last window's result where it is added to each token."""


class SummaryMemory(LayerFeature):
    """A running mean of past windows that is added to a layer's input."""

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

    def unused(self) -> Iterator[str]:
        yield from super().unused()
        if self.enabled and not self.surprise_gate_threshold:
            yield "surprise_gate_sharpness"
