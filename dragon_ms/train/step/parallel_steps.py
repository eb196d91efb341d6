"""The training step on several ranks: whole replicas, or one graph sliced by MindSpore's partitioner."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
from mindspore import Parameter, Tensor, communication, nn
from mindspore.nn.utils import no_init_parameters

from dragon_ms.config import Config
from dragon_ms.inference.scoring import LOSS_COLUMNS, Batch
from dragon_ms.model.loss import LanguageLoss
from dragon_ms.model.weights import weight_specs
from dragon_ms.parallel.model import CarryingLoss, partitioned_model
from dragon_ms.parallel.partitioner import Partitioner
from dragon_ms.parallel.pipeline import MicroBatchLoss, Pipeline, side_by_side
from dragon_ms.parallel.placement import Placement
from dragon_ms.parallel.strategy.folder import describe_strategies
from dragon_ms.train.optim.optimizer import Optimizer, set_slice
from dragon_ms.train.step.parallel_graphs import (
    PipelineGraph,
    PipelineScore,
    ReplicaGradients,
    ReplicaUpdate,
    SlicedGraph,
    SlicedNorm,
    SlicedScore,
)
from dragon_ms.train.step.sliced_weights import SlicedWeights
from dragon_ms.train.step.train_step import PieceResult, TrainStep


class ReplicaStep(TrainStep):
    """Plain data parallelism."""

    def _make_graph(self) -> nn.Cell:
        graph = ReplicaGradients(LanguageLoss(self.model), self._optimizer, self._piece_count > 1)
        self._update = ReplicaUpdate(graph, self._world.create_group("replicas", range(self._world.size)))
        return graph

    def compile(self) -> list[int]:
        runs = super().compile()
        self._update.compile(*(Tensor(np.zeros(weight.shape, np.float32)) for weight in self._optimizer.weights))
        return [*runs, 1]

    def _run_piece(self, inputs: Sequence[Tensor], is_last: bool) -> PieceResult:
        (loss, density, state), grads = self._graph(*inputs)
        return PieceResult(loss, density, state, self._update(*grads) if is_last else None)

    def _placement(self, parameter: Parameter) -> Placement:
        return replace(Placement.whole(parameter.shape), redundant=not self._world.is_primary)


class PartitionedStep(TrainStep):
    """Every other layout. Compiling the graph slices the Parameters, and only then can they be given memory."""

    def _build(self) -> None:
        config, layout, stage = self._config, self.layout, self._place.stage
        self.reads_data = stage in (0, layout.stages - 1) or _layers_read_data(config.with_model(self._settings))
        self._partitioner = Partitioner(config, layout, self._world.rank)
        self._state_axes = [spec.axes for spec in self._state.specs.values()]
        self._partitioner.expect(len(self._blank_piece()), self._state_axes)
        self.model = partitioned_model(self._settings, layout, config.parallel.pipeline_config, self._backend)
        elsewhere = {"embed": stage > 0, **dict.fromkeys(self.model.head_weights, stage < layout.stages - 1)}
        weights = self.model.weights_of_stage(stage)
        self._weights = {name: weight for name, weight in weights.items() if not elsewhere.get(name)}
        with no_init_parameters():
            self._optimizer = Optimizer(self.model, self._weights, config)
            everyone = self._world.create_group("everyone", range(layout.size))
            self._optimizer.norm = SlicedNorm(len(self._optimizer.names), everyone)
            self._graph = self._training = self._make_graph().set_train()

    def _make_graph(self) -> nn.Cell:
        layout, rank = self.layout, self._world.rank
        if layout.stages == 1:
            rows = self._config.runner_config.batch_size * layout.data
            loss = CarryingLoss(self.model, layout, list(self._state.specs.values()), rows)
            return SlicedGraph(loss, self._optimizer, self._piece_count > 1)
        group = self._world.create_group(f"stages_{rank % layout.stage_size}", layout.peers_across_stages(rank))
        shared = [name for name in self._weights if name in self.model.shared_weights]
        return PipelineGraph(self._pipeline(drops=True), self._optimizer, shared, group, layout.optimizer)

    def _pipeline(self, drops: bool) -> nn.Cell:
        return Pipeline(MicroBatchLoss(self.model, not drops), self.layout)

    def _cut(self, arrays: Sequence[np.ndarray], rows: slice, tokens: slice) -> list[np.ndarray]:
        piece = super()._cut(arrays, rows, tokens)
        return piece if self.layout.stages == 1 else [side_by_side(array, self.layout) for array in piece]

    def compile(self) -> list[int]:
        self._partitioner.compile(self._graph, self._blank_inputs(), self._state_axes)
        return [self._piece_count]

    def allocate(self) -> None:
        """Gives memory to this rank's slices, and agrees with the other ranks on who holds what."""
        self.compile()
        for parameter in self._graph.get_parameters():
            if parameter.sliced and parameter.has_init:
                parameter.set_data(Tensor(np.zeros(parameter.shape, np.float32), parameter.dtype), slice_shape=True)
        own = {name: self._locate(name, weight) for name, weight in self._weights.items()}
        slices = SlicedWeights(own, self._world)
        slices.connect(self._optimizer.muon_names)
        self._optimizer.whole = slices
        set_slice(self._optimizer.norm.shares, np.array([1 / slices.copies(name) for name in self._optimizer.names]))
        self._placements = {weight.name: slices.placement(name) for name, weight in self._weights.items()}
        if self._world.is_primary and self._config.run_mode != "eval":
            describe_strategies(self._config.output_dir, self._settings, self.layout)

    def _locate(self, name: str, weight: Parameter) -> Placement:
        shape = weight_specs(self._settings)[name].shape
        if tuple(weight.shape) == shape:
            return Placement.whole(shape)
        mesh, tensor_map, _, _, _, optimizer_group, *_ = self._graph.parameter_layout_dict[weight.name]
        index = communication.get_rank(optimizer_group) if optimizer_group else 0
        rank = self._world.rank % self.layout.stage_size
        return Placement.of_tensor_map(shape, tuple(weight.shape), mesh, tensor_map, rank, index)

    def _placement(self, parameter: Parameter) -> Placement:
        return self._placements[parameter.name.removeprefix("adam_m.").removeprefix("adam_v.")]

    def _run_piece(self, inputs: Sequence[Tensor], is_last: bool) -> PieceResult:
        self._partitioner.compile(self._graph, inputs, self._state_axes)  # the last chunk may be shorter
        outputs, norm = self._graph(*inputs)
        loss, state = outputs if self.layout.stages == 1 else (outputs, ())
        return PieceResult(loss if self._reports_loss else None, None, state, norm)

    @property
    def _reports_loss(self) -> bool:
        """Each rank of the last stage has the whole loss."""
        return self._world.rank == self.layout.size - 1

    @cached_property
    def _validation(self) -> nn.Cell:
        if self.layout.stages == 1:
            return SlicedScore(self._training.loss).set_train(False)
        backward = self.layout.is_scheduled
        return PipelineScore(self._pipeline(drops=False), self._training, backward).set_train(backward)

    def evaluate(self, batch: Batch | None) -> tuple[float, float]:
        batch, total = batch or self._blank_batch(), 0.0
        arrays = [batch[column] for column in LOSS_COLUMNS]
        for rows in self._micro_batches:
            state = self._state.empty
            for tokens in self._chunks:
                inputs = [*map(Tensor, self._cut(arrays, rows, tokens)), *state]
                self._partitioner.compile(self._validation, inputs, self._state_axes)
                loss = self._validation(*inputs).asnumpy().item()
                total += loss if self._reports_loss else 0
                state = self._training.loss.stored_state() if state else ()
        total, scored = self._world.sum([total, self._own_share(batch["loss_mask"])])
        return total, scored


def _layers_read_data(config: Config) -> bool:
    """Whether positions, resets or a layer's choices depend on the tokens, so that every stage must read them."""
    datasets = (config.train_dataset, config.eval_dataset)
    options = [getattr(dataset.data_loader, "config", None) for dataset in datasets if dataset]
    marks_documents = any(option.reset_position_ids or option.reset_attention_mask for option in options if option)
    return marks_documents or config.model_settings.layers_read_tokens
