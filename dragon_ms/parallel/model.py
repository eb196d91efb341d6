"""Builds the model for a layout: its stages, its strategies and what it recomputes."""

from __future__ import annotations

from collections.abc import Sequence

import mindspore as ms
from mindspore import Parameter, ParameterTuple, Tensor, nn, ops
from mindspore.common.initializer import initializer

from dragon_ms.config import Architecture
from dragon_ms.config.parallel import PipelineConfig
from dragon_ms.model import new_model
from dragon_ms.model.declarations import StateSpec
from dragon_ms.model.language_model import LanguageModel
from dragon_ms.model.loss import LanguageLoss
from dragon_ms.ops.backends import Backend
from dragon_ms.parallel.context import SegmentedMemory
from dragon_ms.parallel.layout import Layout
from dragon_ms.parallel.pipeline.boundary import stage_cells
from dragon_ms.parallel.recompute import mark_recomputation
from dragon_ms.parallel.sharding import Mesh, shard


def replicated_model(settings: Architecture, layout: Layout, backend: Backend | None = None) -> LanguageModel:
    """The whole model, for one process or one replica."""
    model = new_model(settings, backend=backend)
    mark_recomputation(model.blocks, layout)
    return model


def partitioned_model(
    settings: Architecture, layout: Layout, pipeline: PipelineConfig, backend: Backend | None = None
) -> LanguageModel:
    """The model for MindSpore's partitioner, with a copy of the shared weights on each stage."""
    whole_history = layout.stages > 1 and pipeline.communication == "activation_tensor"
    model = new_model(settings, layout.partition.stage_of_layer, backend, whole_history)
    if layout.context > 1:
        names = [(weight, weight.name) for weight in model.get_parameters()]
        for core in model.cores():
            core.memory = SegmentedMemory(core.memory, core.settings, layout)
        for weight, name in names:  # MindSpore renames the weights of a Cell that is given a new parent
            weight.name = name
    if layout.stages > 1:
        model.embedding.pipeline_stage, model.head.pipeline_stage = 0, layout.stages - 1
        model.stage_cells = stage_cells(model, layout.partition, pipeline)
    shard(model, layout)
    mark_recomputation(model.blocks, layout)
    return model


class CarryingLoss(nn.Cell):
    """The loss alone, because the partitioner takes every output for a loss. The next state goes to `next_state`."""

    def __init__(self, model: LanguageModel, layout: Layout, specs: Sequence[StateSpec], rows: int) -> None:
        super().__init__(auto_prefix=False)
        self.loss, mesh = LanguageLoss(model), Mesh(layout)
        zeros = (initializer("zeros", spec.shape(rows), getattr(ms, spec.dtype)) for spec in specs)
        self.next_state = ParameterTuple(
            Parameter(values, f"next_state.{index}", requires_grad=False) for index, values in enumerate(zeros)
        )
        self.stores = tuple(ops.Assign().shard((mesh.layout(spec.axes),) * 2) for spec in specs)

    def stored_state(self) -> tuple[Tensor, ...]:
        """Copies, for use outside a graph."""
        return tuple(Tensor(stored.asnumpy().copy(), stored.dtype) for stored in self.next_state)

    def construct(self, *inputs: Tensor) -> Tensor:
        loss, _, state = self.loss(*inputs)
        for i in range(len(state)):
            self.stores[i](self.next_state[i], state[i])
        return loss


class MicroBatchLoss(nn.Cell):
    """The loss alone, as a pipeline needs it: compiled once for all micro-batches, with the stages' Cells called
    directly, so that MindSpore can cut the graph between them."""

    @ms.lazy_inline(attrs=["drops"])
    def __init__(self, model: LanguageModel, drops: bool) -> None:
        super().__init__(auto_prefix=False)
        self.model, self.drops = model, drops

    def construct(
        self,
        input_ids: Tensor,
        labels: Tensor,
        loss_weights: Tensor,
        position_ids: Tensor,
        resets: Tensor,
        dropout_keys: Tensor,
    ) -> Tensor:
        rows, length = input_ids.shape
        lengths = ops.full((rows,), length, dtype=ms.int32)
        z, keys = self.model.embedding(input_ids), dropout_keys if self.drops else None
        for cell in self.model.stage_cells:
            z = cell(z, None, position_ids, resets, lengths, keys, input_ids)[0]
        return self.model.head(z, labels, loss_weights)
