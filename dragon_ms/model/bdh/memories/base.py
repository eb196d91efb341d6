from collections.abc import Mapping
from typing import ClassVar

from mindspore import Parameter, Tensor, nn

from dragon_ms.config.model.bdh import BDHSettings
from dragon_ms.ops.backends import Backend

LayerState = tuple[Tensor, ...]


class Memory(nn.Cell):
    """Reads the past, and stores this call's tokens: a, state = memory(x, u, state, positions, resets, lengths).

    u is [B, T, D] and a is [H, B, T, D]. The state's tensors are those that the memory declares; a state of None starts
    empty and returns None. It is cleared before each token where `resets` [B, T] is 1, and tokens past a row's entry in
    `lengths` [B] leave it alone.
    """

    shared_read: ClassVar[bool] = False  # whether a is [1, B, T, D], the same for all heads
    reads_dense_x: ClassVar[bool] = False  # whether x must be a plain [H, B, T, N], whatever form encode has
    log_decay: tuple[float, ...] | None = None  # by head, if the state shrinks by just that at every token

    def __init__(self, settings: BDHSettings, weights: Mapping[str, Parameter], backend: Backend) -> None:
        super().__init__()
