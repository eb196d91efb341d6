"""What crosses the border between two chunks of a pipeline: one tensor, in the transport type.

An attention residual's stream is z and the history of what each layer added. `activation_tensor` sends all of that.
`block_residual_cache` sends the blocks and recent entries that later layers read, and not z if they add up to it.
"""

from collections.abc import Sequence

import mindspore as ms
from mindspore import Parameter, Tensor, nn, ops

from dragon_ms.config.parallel import PipelineConfig
from dragon_ms.model.bdh.connectors.attention_residual import AttentionResidualLayer, Regroup
from dragon_ms.model.bdh.row_ops import joining
from dragon_ms.model.language_model import LanguageModel
from dragon_ms.ops.core.axes import over
from dragon_ms.ops.core.sequence import Columns
from dragon_ms.parallel.pipeline.partition import Partition

_HALF_TYPES = {"bf16": ms.bfloat16, "f16": ms.float16}


class PackHistory(nn.Cell):
    """The last `count` tensors of the stream, side by side."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.count, self.join = count, joining("bs_", 2, count)

    def construct(self, stream: tuple[Tensor, ...]) -> Tensor:
        return self.join(stream[-self.count :]) if self.count > 1 else stream[-1]


class UnpackHistory(nn.Cell):
    def __init__(self, held: Sequence[range], sends_z: bool, width: int) -> None:
        super().__init__()
        self.count = sends_z + len(held)
        self.split = Columns("bs_", [width] * self.count)
        self.total = None if sends_z else Regroup([range(held[-1].stop)], held)

    def construct(self, message: Tensor) -> tuple[Tensor, ...]:
        parts = self.split(message)
        return parts if self.total is None else self.total(*parts) + parts


class Touch(nn.Cell):
    """Adds a zero that depends on a weight.

    The stages sum the gradients of all shared weights, but a stage's layers may not read a connector's.
    """

    def __init__(self, weight: Parameter, axes: str) -> None:
        super().__init__(auto_prefix=False)
        whole = "_" * weight.ndim
        self.weight, self.square, self.sum = weight, over(ops.Square(), whole), over(ops.ReduceSum(True), whole)
        self.negate, self.relu = over(ops.Neg(), whole), over(ops.ReLU(), whole)
        self.add = over(ops.Add(), axes, whole)

    def construct(self, z: Tensor) -> Tensor:
        return self.add(z, self.relu(self.negate(self.sum(self.square(self.weight)))))


class Chunk(nn.Cell):
    """The layers between two borders, called like one. The partitioner would lose a tuple that left a stage's Cell."""

    def __init__(self, model: LanguageModel, layers: range, stage: int, config: PipelineConfig) -> None:
        super().__init__(auto_prefix=False)
        is_last = layers.stop == model.settings.n_layer
        self.layers = nn.CellList([model.blocks[layer] for layer in layers], auto_prefix=False)
        self.unpack = _unpacker(model, layers.start, config)
        following = _unpacker(model, layers.stop, config)
        self.pack = PackHistory(following.count) if following is not None else None
        received, sent = model.stream_axes(layers.start), model.stream_axes(layers.stop)
        self.widen, self.narrow = over(ops.Cast(), received), over(ops.Cast(), sent)
        self.dtype = ms.float32 if is_last else _HALF_TYPES.get(config.cache.transport_dtype, ms.float32)
        weights = [model.stage_weights[stage][name] for name in model.connector_weights]
        self.touches = nn.CellList([Touch(weight, received) for weight in weights], auto_prefix=False)

    def construct(self, message: Tensor, state: None, *facts: Tensor) -> tuple[Tensor]:
        z = self.widen(message, ms.float32)
        for touch in self.touches:
            z = touch(z)
        z = z if self.unpack is None else self.unpack(z)
        for layer in self.layers:
            z = layer(z, None, *facts)[0]
        return (self.narrow(z if self.pack is None else self.pack(z), self.dtype),)


def _unpacker(model: LanguageModel, layer: int, config: PipelineConfig) -> UnpackHistory | None:
    """For the message before this layer, if it holds a history."""
    if not (0 < layer < len(model.blocks) and isinstance(model.blocks[layer], AttentionResidualLayer)):
        return None
    held = model.blocks[layer].held
    return UnpackHistory(held, config.communication == "activation_tensor" or held[0].start > 0, model.settings.n_embd)


def stage_cells(model: LanguageModel, partition: Partition, config: PipelineConfig) -> nn.CellList:
    """The Cells that a pipeline calls in turn, each marked with its stage. A plain float32 z needs only the layers."""
    cells, stages = list(model.blocks), partition.stage_of_layer
    if model.has_connector or config.cache.transport_dtype in _HALF_TYPES:
        stages = [stages[layers.start] for layers in partition.chunks]
        cells = [Chunk(model, layers, stage, config) for layers, stage in zip(partition.chunks, stages, strict=True)]
    for cell, stage in zip(cells, stages, strict=True):
        cell.pipeline_stage = stage
    return nn.CellList(cells, auto_prefix=False)
