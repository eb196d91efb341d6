"""What a model carries from one call to the next."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import singledispatch
from typing import Any, NamedTuple

from dragon_ms.config.model.architecture import Architecture
from dragon_ms.config.model.bdh import BDHSettings
from dragon_ms.errors import DragonError
from dragon_ms.model.bdh.low_bit.rho_spec import stored_specs
from dragon_ms.model.bdh.memories import declaration_of
from dragon_ms.model.bdh.variants import spec as variants
from dragon_ms.model.declarations import StateSpec
from dragon_ms.model.transformer import spec as transformer


class State(NamedTuple):
    position: Any  # int32 Tensor [B]: the tokens that each row has read
    layers: tuple[tuple[Any, ...], ...]  # each layer's Tensors, in the order of `layer_state_specs`


def state_specs(settings: BDHSettings) -> tuple[StateSpec, ...]:
    """The tensors that the sequence memory computes with."""
    return declaration_of(settings).state(settings)


def block_state_specs(settings: BDHSettings, layer: int) -> tuple[StateSpec, ...]:
    """The sequence memory's tensors as a layer stores them."""
    stored = stored_specs(settings.rho, state_specs(settings.of_layer(layer)))
    return tuple(replace(spec, views=settings.views(layer)) for spec in stored)


@singledispatch
def layer_state_specs(settings: Any) -> tuple[tuple[StateSpec, ...], ...]:
    """Each layer's tensors: the sequence memory's, then those of the extra memories."""
    return tuple(block_state_specs(settings, i) + variants.state(settings, i) for i in range(settings.n_layer))


layer_state_specs.register(transformer.state)


def named_state_specs(settings: Architecture) -> dict[str, StateSpec]:
    """The same in one flat sequence, by their names in a checkpoint."""
    return {f"state.{i}.{spec.name}": spec for i, specs in enumerate(layer_state_specs(settings)) for spec in specs}


def check_state(all_specs: Sequence[Sequence[StateSpec]], state: Sequence[Any], batch: int | None = None) -> None:
    """Refuse a state that another model or another batch size left behind."""
    if not (isinstance(state, Sequence) and len(state) == 2 and hasattr(state[0], "shape")):
        raise DragonError(f"The state must be one that the model returned, or None, not a {type(state).__name__}.")
    position, layers = state
    batch = batch or math.prod(position.shape)
    if str(position.dtype).lower() != "int32":
        raise DragonError(f"The state's position is {position.dtype}, not int32.")
    if tuple(position.shape) != (batch,):
        raise DragonError(f"The state's position has shape {list(position.shape)}, but the input has {batch} rows.")
    if len(layers) != len(all_specs):
        raise DragonError(f"The state has {len(layers)} layers, but the model has {len(all_specs)}.")
    for index, (specs, tensors) in enumerate(zip(all_specs, layers, strict=True)):
        if len(tensors) != len(specs):
            names = ", ".join(spec.name for spec in specs)
            raise DragonError(f"Layer {index} of the state has {len(tensors)} tensors, but the model keeps: {names}.")
        for spec, tensor in zip(specs, tensors, strict=True):
            if tuple(tensor.shape) != spec.shape(batch):
                raise DragonError(
                    f"The state's {spec.name} in layer {index} has shape {list(tensor.shape)}, "
                    f"but this model needs {list(spec.shape(batch))}."
                )
            if str(tensor.dtype).lower() != spec.dtype:
                raise DragonError(f"The state's {spec.name} in layer {index} is {tensor.dtype}, not {spec.dtype}.")
