from mindspore import Tensor, nn

from dragon_ms.config.model.bdh import BDHSettings
from dragon_ms.ops.bdh.gate_decode.plain import KeyedDropout
from dragon_ms.ops.core.dropout import neuron_keys


class StreamDropout(nn.Cell):
    """Keyed dropout on [B, T, ...]. It takes the keys of a layer beyond the last, for a mask unlike any block's."""

    def __init__(self, settings: BDHSettings, rate: float, index: int, width: int) -> None:
        super().__init__()
        self.dropout = KeyedDropout(rate, "_b__") if rate else None
        self.keys = Tensor(neuron_keys(settings.n_layer + index, 1, width))

    def construct(self, values: Tensor, token_keys: Tensor | None) -> Tensor:
        if self.dropout is None or token_keys is None:
            return values
        return self.dropout(values.reshape((1, *token_keys.shape, -1)), token_keys, self.keys).reshape(values.shape)
