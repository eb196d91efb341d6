"""The model's part of a run's manifest."""

from functools import singledispatch
from typing import Any

from dragon_ms.config.model.architecture import Architecture
from dragon_ms.config.model.bdh import BDHSettings
from dragon_ms.model.declarations import StateSpec
from dragon_ms.model.state import layer_state_specs
from dragon_ms.model.transformer import spec as transformer


def _tensor(spec: StateSpec) -> dict[str, Any]:
    axes = {spec.row_axis: None, **spec.sizes}
    return {"name": spec.name, "axes": [{"name": name, "size": size} for name, size in axes.items()]}


@singledispatch
def model_spec(settings: Any) -> dict[str, Any]:
    sizes = ("n_embd", "n_head", "n_layer", "latent_total", "latent_per_head")
    initialization = settings.initialization
    return {
        "arch": "dragon_bdh",
        **{name: getattr(settings, name) for name in sizes},
        "shared_layer_weights": True,
        "sequence_kernel": settings.sequence_kernel.as_written(),
        "bdh_initialization_kind": initialization.kind,
        "bdh_residual_scaling_kind": initialization.residual_scaling.kind,
        "bdh_neuron_gain_kind": initialization.neuron_gains.kind,
        "bdh_topology_prior_kind": initialization.topology_prior.kind,
        "bdh_firing_target_kind": initialization.firing_targets.kind,
    }


model_spec.register(transformer.model_spec)


def _neurons(settings: Architecture, layer: int) -> dict[str, int]:
    if not isinstance(settings, BDHSettings):
        return {}
    total = settings.latent_totals[layer]
    return {"latent_total": total, "latent_per_head": total // settings.n_head}


def state_layout(settings: Architecture) -> dict[str, Any]:
    """The tensors that each layer really keeps."""
    layers = [
        {"layer_index": index, **_neurons(settings, index), "tensors": [_tensor(spec) for spec in specs]}
        for index, specs in enumerate(layer_state_specs(settings))
    ]
    return {"state_family": f"{settings.model_type}_model_state", "position_tracked": True, "layers": layers}
