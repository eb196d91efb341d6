"""Runs the real model over a text, operator by operator, and listens to its neurons."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from dragon_ms import runtime
from dragon_ms.analysis.activity import Activity

if TYPE_CHECKING:
    from dragon_ms.model.bdh.block import Block
    from dragon_ms.model.bdh.model import BDH

_TOKENS_A_CALL = 128


def record_activity(model: "BDH", ids: np.ndarray) -> Activity:
    """Reads `ids` in windows of `seq_length`, each from an empty memory, as in training.

    The model must have `fused_kernels: false`, because the fused operators keep x and y to themselves.
    """
    settings = model.settings
    activity = Activity(settings.n_layer, len(ids), settings.latent_total)
    with _eager(), ExitStack() as hooks:
        taps = [_Tap(model, layer, block, hooks) for layer, block in enumerate(model.cores())]
        for window in range(0, len(ids), settings.seq_length):
            state, window_end = None, min(window + settings.seq_length, len(ids))
            for first in range(window, window_end, _TOKENS_A_CALL):
                piece = ids[first : min(first + _TOKENS_A_CALL, window_end)]
                largest = np.zeros((2, len(piece), settings.n_head, settings.latent_per_head), np.float32)
                for tap in taps:
                    tap.aim(first - window, largest, activity.x_share[:, first:], activity.y_share[:, first:])
                state = model(piece[None], state)[1]
                activity.add(first, *largest.reshape(2, len(piece), -1))
    return activity


class _Tap:
    """Hears one layer. Variants call a block on repeated, regrouped or pooled tokens, so it goes by their positions."""

    def __init__(self, model: "BDH", layer: int, block: "Block", hooks: ExitStack) -> None:
        settings, self._layer = model.settings, layer
        is_clocked = settings.has("clocked_slow_memory", layer)
        self._tokens_a_position = settings.clocked_slow_memory.chunk_tokens if is_clocked else 1
        gate = next(cell for _, cell in block.gate_decode.cells_and_names() if hasattr(cell, "decode"))
        for cell, listener in ((block.memory, self._hear_positions), (gate, self._hear_x), (gate.decode, self._hear_y)):
            hooks.callback(cell.register_forward_pre_hook(listener).remove)

    def aim(self, first_position: int, largest: np.ndarray, *shares: np.ndarray) -> None:
        """Where the next call's x and y go: `largest` is [2, tokens, H, N], and each share is [layers, tokens]."""
        self._first_position, self._largest, self._shares = first_position, largest, shares

    def _hear_positions(self, memory: Any, inputs: tuple) -> None:
        _, _, _, positions, _, lengths = inputs
        real = positions.asnumpy()[0, : lengths.asnumpy()[0]]
        self._entries = np.flatnonzero(np.diff(real, append=-1))  # of a token's fast steps, the last
        self._tokens = (real[self._entries] + 1) * self._tokens_a_position - 1 - self._first_position

    def _hear_x(self, gate: Any, inputs: tuple) -> None:
        self._shape = inputs[0].shape
        self._keep(0, inputs[0])

    def _hear_y(self, decode: Any, inputs: tuple) -> None:
        self._keep(1, inputs[0])

    def _keep(self, which: int, tensor: Any) -> None:
        by_view = tensor.asnumpy().reshape(self._shape)[:, :, self._entries].transpose(1, 2, 0, 3)  # [B, T, H, N]
        self._shares[which][self._layer, self._tokens] = (by_view > 0).mean((0, 2, 3))
        own_neurons = self._largest[which, :, :, : by_view.shape[3]]
        own_neurons[self._tokens] = np.maximum(own_neurons[self._tokens], by_view.max(0))


@contextmanager
def _eager() -> Iterator[None]:
    """Hooks run only outside a compiled graph. Operators that are not synchronised would spin while they wait."""
    ms = runtime.import_mindspore()
    before = {key: ms.get_context(key) for key in ("mode", "pynative_synchronize")}
    ms.set_context(mode=ms.PYNATIVE_MODE, pynative_synchronize=True)
    try:
        yield
    finally:
        ms.set_context(**before)
