"""Muon (Jordan et al., 2024), scaled to AdamW's update size.

The momentum is element-wise, so it is kept in the step's graph, on whatever slices a rank holds. Orthogonalising
needs whole matrices, so it follows the graph, and gives the same result under every layout.
"""

import math
from collections.abc import Mapping
from typing import TypeVar

import numpy as np
from mindspore import Parameter, Tensor, nn, ops

from dragon_ms.config.training.optimization import MuonSettings
from dragon_ms.errors import ConfigError
from dragon_ms.model.declarations import Shape, WeightSpec

Array = TypeVar("Array", Tensor, np.ndarray)

DEFAULT_TARGETS = (
    *("encoder", "encoder_v", "decoder", "decoder_x", "decoder_y", "lm_head"),
    *("in_proj", "out_proj", "x_proj", "dt_proj_weight"),
    *("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"),
)
_QUINTIC = (3.4445, -4.775, 2.0315)
_LEAST_NORM = 1e-7


def muon_targets(settings: MuonSettings, specs: Mapping[str, WeightSpec]) -> list[str]:
    """The names of the weights that Muon updates."""
    matrices = {
        name: name.rpartition(".")[2] for name, spec in specs.items() if spec.trainable and len(spec.shape) in (2, 3)
    }
    wanted = settings.target_modules or DEFAULT_TARGETS
    targets = [name for name, last in matrices.items() if last in wanted]
    unknown = [last for last in wanted if last not in (*matrices.values(), *DEFAULT_TARGETS)]
    if unknown or not targets:
        raise ConfigError(
            f"optimizer.muon.target_modules names {', '.join(unknown or wanted)}, but this model's matrices are "
            f"{', '.join(dict.fromkeys(matrices.values()))}."
        )
    return targets


def matrix_shape(settings: MuonSettings, spec: WeightSpec) -> Shape:
    """A weight as [matrices, rows, columns]."""
    *leading, columns = spec.export_shape
    matrices = leading[0] if len(leading) == 2 and settings.split_decoder_heads else 1
    return matrices, math.prod(leading) // matrices, columns


def muon_update(settings: MuonSettings, direction: Array) -> Array:
    """What a rate of 1 subtracts from the matrices [M, R, C]: `direction` with its singular values brought near 1."""
    _, rows, columns = direction.shape
    x = direction if rows <= columns else direction.swapaxes(1, 2)
    x = x / ((x * x).sum((1, 2), keepdims=True) ** 0.5).clip(_LEAST_NORM, None)
    a, b, c = _QUINTIC
    for _ in range(settings.ns_steps):
        gram = x @ x.swapaxes(1, 2)
        x = a * x + (b * gram + c * (gram @ gram)) @ x
    x = x if rows <= columns else x.swapaxes(1, 2)
    return x * (settings.matched_adamw_rms * math.sqrt(max(rows, columns)))


class Momentum(nn.Cell):
    """Adds `factor` times the gradient to the momentum, and stores what is to be orthogonalised in `direction`.

    A factor of 0 leaves the momentum alone, whatever the gradient holds.
    """

    def __init__(self, settings: MuonSettings) -> None:
        super().__init__(auto_prefix=False)
        self.decay, self.nesterov = settings.momentum, settings.nesterov
        self.scale = ops.MulNoNan()

    def construct(self, momentum: Parameter, direction: Parameter, gradient: Tensor, factor: Tensor) -> Tensor:
        gradient = self.scale(gradient, factor)
        applies = ops.sign(factor)
        updated = momentum * (applies * self.decay + (1 - applies)) + gradient
        ops.assign(momentum, updated)
        ops.assign(direction, gradient + self.decay * updated if self.nesterov else updated)
        return factor
