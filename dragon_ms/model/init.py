"""Initial weights. Each is a function of the settings, its name and the seed alone, so every layout starts alike."""

import zlib

import numpy as np
from numpy.typing import NDArray

from dragon_ms.config.model.architecture import Architecture
from dragon_ms.model.weights import weight_specs


def initial_weight(settings: Architecture, name: str, seed: int) -> NDArray[np.float32]:
    spec = weight_specs(settings)[name]
    value = spec.draw(np.random.default_rng([seed, zlib.crc32(name.encode())]))
    return np.require(np.broadcast_to(value, spec.shape), np.float32, ["C", "W"])


def initial_weights(settings: Architecture, seed: int) -> dict[str, NDArray[np.float32]]:
    return {name: initial_weight(settings, name, seed) for name in weight_specs(settings)}
