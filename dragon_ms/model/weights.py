"""Every weight of a model, by its name in checkpoints and exports: its first value, and whether a stored one fits."""

import math
import zlib
from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import NDArray

from dragon_ms.config.model.architecture import Architecture
from dragon_ms.config.model.specs import Shape, WeightSpec
from dragon_ms.errors import CheckpointError, ConfigError


def weight_specs(settings: Architecture) -> dict[str, WeightSpec]:
    if settings.vocab_size is None:
        raise ConfigError("model_config.vocab_size is not set, and there is no tokenizer here to take it from.")
    return settings.weights(settings.vocab_size)


def read_under(
    settings: Architecture, stored: Architecture, read: Callable[..., np.ndarray]
) -> Callable[..., np.ndarray]:
    """`read(name, box)` of a stored model, for one with other settings, which some weights follow."""
    adapters = {name: spec.adapt for name, spec in weight_specs(settings).items() if spec.adapt}

    def adapted(name: str, box: tuple[slice, ...] | None = None) -> np.ndarray:
        return adapters[name](read(name), stored)[box or ...] if name in adapters else read(name, box)

    return adapted


def parameter_count(settings: Architecture) -> int:
    return sum(math.prod(spec.shape) for spec in weight_specs(settings).values() if spec.trainable)


def check_fit(settings: Architecture, shapes: Mapping[str, Shape]) -> None:
    """Refuse a set of tensors that is not exactly this model's, naming every difference."""
    specs = weight_specs(settings)
    differences = [f"{name} is missing" for name in specs if name not in shapes]
    differences += [f"{name} is not a weight of this model" for name in shapes if name not in specs]
    differences += [
        f"{name} has shape {list(shapes[name])}, not {list(spec.export_shape)}"
        for name, spec in specs.items()
        if name in shapes and tuple(shapes[name]) not in (spec.shape, spec.export_shape)
    ]
    if differences:
        raise CheckpointError("The weights do not fit the model's settings: " + "; ".join(differences) + ".")


def initial_weight(settings: Architecture, name: str, seed: int) -> NDArray[np.float32]:
    """A function of the settings, the name and the seed alone, so every layout starts alike."""
    spec = weight_specs(settings)[name]
    value = spec.init(np.random.default_rng([seed, zlib.crc32(name.encode())]))
    return np.require(np.broadcast_to(value, spec.shape), np.float32, ["C", "W"])


def initial_weights(settings: Architecture, seed: int) -> dict[str, NDArray[np.float32]]:
    return {name: initial_weight(settings, name, seed) for name in weight_specs(settings)}
