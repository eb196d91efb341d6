"""Decoding on the fused C++ step, which touches only the active neurons' weights and state."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dragon_ms.config.model.bdh import BDHSettings
from dragon_ms.config.model.draws import firing_thresholds
from dragon_ms.errors import DragonError
from dragon_ms.model.state import State
from dragon_ms.native.call import BoundCall
from dragon_ms.ops.bdh.decode_step import NORM_CODES
from dragon_ms.ops.bdh.linear_attention import ROTATION_CODES

Arrays = Mapping[str, NDArray[Any]]


def transposed(matrices: NDArray[np.float32]) -> NDArray[np.float32]:
    """[count, rows, columns] to [count, columns, rows]; several times faster than NumPy's copy."""
    count, rows, columns = matrices.shape
    result = np.empty((count, columns, rows), np.float32)
    BoundCall("transpose_matrices", matrices, result)()
    return result


def runs_natively(implementations: Mapping[str, str]) -> bool:
    """Whether a model with these forms of its operators is on the C++ ones that the fused step stands in for."""
    return all(implementations.get(operator) == "native" for operator in ("encode", "linear_attention", "gate_decode"))


class NativeStepper:
    """Works on its own copy of the state. A subclass may keep the three large matrices in another storage."""

    layer_operator = "step_layer"

    def __init__(self, settings: BDHSettings, weights: Arrays, state: State) -> None:
        rotation = "none" if settings.rotary_embedding == "alibi" else settings.rotary_embedding
        self.table, self.positions = weights["embed"], np.array(state.position.asnumpy(), np.int32)
        rows = len(self.positions)
        self.u = np.empty((rows, settings.n_embd), np.float32)
        self.logits = np.empty((rows, len(self.table)), np.float32)
        norm = _norm_arguments(settings, weights)
        shared = (
            self.u,
            *norm,
            np.array(firing_thresholds(settings), np.float32),
            weights.get("rope_frequencies", np.zeros(settings.latent_per_head, np.float32)),
            np.array(settings.memory.log_decay(settings), np.float32),
            np.array([ROTATION_CODES[rotation]], np.int32),
            self.positions,
        )
        matrices = self.matrices(weights)
        layers = [
            (*shared, np.array(rho.asnumpy(), np.float32), np.ones((rows, settings.n_head), np.float32), *matrices)
            for (rho,) in state.layers
        ]
        self.calls = [
            BoundCall("step_norm", self.u, *norm),
            *(BoundCall(self.layer_operator, *arguments) for arguments in layers),
            BoundCall("step_logits", self.u, transposed(weights["lm_head"][None])[0], self.logits),
        ]

    def matrices(self, weights: Arrays) -> tuple[NDArray[Any], ...]:
        """The last arguments of the layer's operator."""
        return transposed(weights["encoder"]), transposed(weights["encoder_v"]), weights["decoder"]

    def step(self, token_ids: NDArray[Any]) -> NDArray[np.float32]:
        self.u[:] = self.table[self._checked(token_ids)]
        for call in self.calls:
            call()
        self.positions += 1
        return self.logits.copy()

    def _checked(self, token_ids: NDArray[Any]) -> NDArray[Any]:
        """NumPy would count a negative id from the table's end, and spread one id over all rows."""
        ids, (rows, vocabulary) = np.asarray(token_ids), self.logits.shape
        if ids.shape != (rows,) or ids.dtype.kind not in "iu" or ids.min() < 0 or ids.max() >= vocabulary:
            raise DragonError(f"A step takes {rows} token ids below {vocabulary}, one a row, not {ids.tolist()}.")
        return ids


def _norm_arguments(settings: BDHSettings, weights: Arrays) -> tuple[NDArray[Any], ...]:
    alpha, shift = (weights.get(name, np.zeros(1))[0] for name in ("norm.alpha", "norm.shift"))
    return (
        np.array([NORM_CODES[settings.normalization.kind]], np.int32),
        np.array([settings.normalization.eps, alpha, shift], np.float32),
        weights.get("norm.gamma", np.ones(settings.n_embd, np.float32)),
        weights.get("norm.beta", np.zeros(settings.n_embd, np.float32)),
    )
