"""Runs the real model over a text, operator by operator, and records its neurons."""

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
                chunk = ids[first : min(first + _TOKENS_A_CALL, window_end)]
                largest = np.zeros((2, len(chunk), settings.n_head, settings.latent_per_head), np.float32)
                for tap in taps:
                    tap.aim(first - window, largest, activity.x_share[:, first:], activity.y_share[:, first:])
                state = model(chunk[None], state)[1]
                activity.add(first, *largest.reshape(2, len(chunk), -1))
    return activity


class _Tap:
    """Probes one layer. It goes by positions, since variants call a block on repeated, regrouped or pooled tokens."""

    def __init__(self, model: "BDH", layer: int, block: "Block", hooks: ExitStack) -> None:
        from dragon_ms.ops.bdh.gate_decode.plain import probe_neurons

        settings, self._layer = model.settings, layer
        is_clocked = "clocked_slow_memory" in settings.variants_of(layer)
        self._tokens_a_position = settings.clocked_slow_memory.chunk_tokens if is_clocked else 1
        hooks.callback(block.memory.register_forward_pre_hook(self._see_positions).remove)
        probe_neurons(block, self._see_neurons)
        hooks.callback(probe_neurons, block, None)

    def aim(self, first_position: int, largest: np.ndarray, *shares: np.ndarray) -> None:
        """Where the next call's x and y go: `largest` is [2, tokens, H, N], and each share is [layers, tokens]."""
        self._first_position, self._largest, self._shares = first_position, largest, shares

    def _see_positions(self, memory: Any, inputs: tuple) -> None:
        _, _, _, positions, _, lengths = inputs
        real = positions.asnumpy()[0, : lengths.asnumpy()[0]]
        self._entries = np.flatnonzero(np.diff(real, append=-1))  # of a token's fast steps, the last
        self._tokens = (real[self._entries] + 1) * self._tokens_a_position - 1 - self._first_position

    def _see_neurons(self, x: Any, y: Any) -> Any:
        for tensor, shares, largest in zip((x, y), self._shares, self._largest, strict=True):
            by_view = tensor.asnumpy()[:, :, self._entries].transpose(1, 2, 0, 3)  # [B, T, H, N]
            shares[self._layer, self._tokens] = (by_view > 0).mean((0, 2, 3))
            own_neurons = largest[:, :, : by_view.shape[3]]
            own_neurons[self._tokens] = np.maximum(own_neurons[self._tokens], by_view.max(0))
        return y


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
