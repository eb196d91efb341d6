"""Puts a layer together: connector, then summary memory, then the clocked layer or the block."""

from collections.abc import Mapping

from mindspore import Parameter, nn

from dragon_ms.config.model.bdh import BDHSettings
from dragon_ms.model.bdh.block import Block
from dragon_ms.model.bdh.connectors.attention_residual import AttentionResidualLayer
from dragon_ms.model.bdh.connectors.mhc import HyperConnectedLayer
from dragon_ms.model.bdh.variants.clocked_memory import ClockedLayer
from dragon_ms.model.bdh.variants.summary_memory import SummaryLayer
from dragon_ms.model.bdh.variants.y_recurrence import RecurrentBlock
from dragon_ms.ops.backends import Backend


def build_layer(
    settings: BDHSettings, weights: Mapping[str, Parameter], backend: Backend, index: int, whole_history: bool
) -> nn.Cell:
    """A Cell that is called like a Block. For the plain model it is one."""
    layer = (RecurrentBlock if settings.has("y_neuron_recurrence", index) else Block)(settings, weights, backend, index)
    if settings.has("clocked_slow_memory", index):
        layer = ClockedLayer(layer, settings, index)
    if settings.has("summary_memory", index):
        layer = SummaryLayer(layer, settings, index)
    if settings.has("mhc", index):
        return HyperConnectedLayer(layer, settings, weights, backend, index)
    if settings.residual_connector in ("attention_residual", "block_attention_residual"):
        return AttentionResidualLayer(layer, settings, weights, backend, index, whole_history)
    return layer
