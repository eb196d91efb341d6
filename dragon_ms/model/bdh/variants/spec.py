"""The state of the extra memories, in the order in which it follows the sequence memory's."""

from dragon_ms.config.model.bdh import BDHSettings
from dragon_ms.errors import ConfigError
from dragon_ms.model.declarations import StateSpec


def trigger_of(settings: BDHSettings) -> tuple[int, ...]:
    """The tokens that make the summary memory write; none if every window does."""
    summary = settings.summary_memory
    if summary.write_trigger_text and not summary.write_trigger_token_ids:
        raise ConfigError(
            "summary_memory.write_trigger_text is set, and there is no tokenizer here to encode it. "
            "Set write_trigger_token_ids instead."
        )
    return summary.write_trigger_token_ids or ()


def y_neuron_state(settings: BDHSettings, layer: int) -> tuple[StateSpec, ...]:
    sizes = {"heads": settings.n_head, "latent_per_head": settings.of_layer(layer).latent_per_head}
    return (StateSpec("y_neuron_state", sizes, "bhn", settings.views(layer)),)


def _vectors(settings: BDHSettings, layer: int, name: str, axis: str, size: int) -> StateSpec:
    return StateSpec(name, {"streams": settings.views(layer), "time": 1, axis: size}, "b___", row_axis="batch")


def clocked_state(settings: BDHSettings, layer: int) -> tuple[StateSpec, ...]:
    names = ("clocked_slow_hidden", "clocked_slow_sum")
    return tuple(_vectors(settings, layer, name, "dense_dim", settings.n_embd) for name in names)


def summary_state(settings: BDHSettings, layer: int) -> tuple[StateSpec, ...]:
    names, trigger = ("summary_memory_hidden", "summary_memory_sum"), trigger_of(settings)
    specs = [_vectors(settings, layer, name, "dense_dim", settings.n_embd) for name in names]
    if trigger:
        specs.append(_vectors(settings, layer, "summary_memory_matches", "count", 1))
    if len(trigger) > 1:
        specs.append(_vectors(settings, layer, "summary_memory_tokens", "tokens", len(trigger) - 1))
    return tuple(specs)


def state(settings: BDHSettings, layer: int) -> tuple[StateSpec, ...]:
    owners = {
        "y_neuron_recurrence": y_neuron_state,
        "clocked_slow_memory": clocked_state,
        "summary_memory": summary_state,
    }
    return tuple(spec for name, owner in owners.items() if settings.has(name, layer) for spec in owner(settings, layer))
