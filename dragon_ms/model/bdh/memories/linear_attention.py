from collections.abc import Mapping

import mindspore as ms
from mindspore import Parameter, Tensor, ops

from dragon_ms.config.model.bdh import BDHSettings
from dragon_ms.model.bdh.memories.base import LayerState, Memory
from dragon_ms.model.bdh.memories.linear_attention_spec import operator_spec
from dragon_ms.model.bdh.variants.fanout import FirstNeurons
from dragon_ms.ops.backends import Backend


class LinearAttention(Memory):
    """BDH's own memory: x is both query and key, and u is every head's value."""

    def __init__(self, settings: BDHSettings, weights: Mapping[str, Parameter], backend: Backend) -> None:
        super().__init__(settings, weights, backend)
        spec = operator_spec(settings)
        self.attend, self.log_decay = backend.build(spec), spec.log_decay
        self.frequencies = weights.get("rope_frequencies", ops.zeros(settings.latent_per_head, ms.float32))
        self.own_neurons = FirstNeurons("n", settings.latent_per_head)

    def construct(
        self, x: Tensor, u: Tensor, state: LayerState | None, positions: Tensor, resets: Tensor, lengths: Tensor
    ) -> tuple[Tensor, LayerState | None]:
        frequencies = self.own_neurons(self.frequencies)
        a, rho = self.attend(x, u, frequencies, positions, resets, lengths, None if state is None else state[0])
        return a, None if state is None else (rho,)
