"""Decoding from packed weights, on the fused C++ step."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dragon_ms.config.model.bdh import BDHSettings
from dragon_ms.model.bdh.low_bit.formats import product_formats, scale_name
from dragon_ms.model.bdh.native_stepper import Arrays, NativeStepper
from dragon_ms.model.state import State


def steps_natively(settings: BDHSettings, implementations: Mapping[str, str]) -> bool:
    """Whether the fused step computes this model's function. It keeps rho in float32."""
    native = all(implementations.get(name) == "native" for name in ("low_bit_encode", "linear_attention"))
    return native and set(settings.variants) <= {"quant"} and not settings.rho.is_lossy


class PackedStepper(NativeStepper):
    layer_operator = "low_bit_step_layer"

    def __init__(self, settings: BDHSettings, weights: Arrays, state: State) -> None:
        self.formats = product_formats(settings.quant, packed=True)
        super().__init__(settings, weights, state)

    def matrices(self, weights: Arrays) -> tuple[NDArray[Any], ...]:
        arguments: list[NDArray[Any]] = []
        for name, formats in self.formats.items():
            rows = weights[name] if name == "decoder" else np.ascontiguousarray(weights[name].swapaxes(1, 2))
            arguments += [formats.as_array(), rows, weights.get(scale_name(name), np.ones(1, np.float32))]
        return tuple(arguments)
