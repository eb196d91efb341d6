"""One optimizer update from the host's side: it cuts a batch into pieces and feeds them to the compiled graph."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from mindspore import Parameter, Tensor, nn

from dragon_ms.checkpoint import Shard
from dragon_ms.config import Architecture, Config
from dragon_ms.inference.scoring import LOSS_COLUMNS, Batch, FlatState, Scorer, spans
from dragon_ms.model.loss import LanguageLoss
from dragon_ms.model.state import named_state_specs
from dragon_ms.ops.backends import Backend
from dragon_ms.ops.core.dropout import token_keys
from dragon_ms.parallel import World
from dragon_ms.parallel.layout import Layout
from dragon_ms.parallel.model import replicated_model
from dragon_ms.parallel.placement import Placement
from dragon_ms.train.optim.loss_scale import LossScaler
from dragon_ms.train.optim.optimizer import NO_UPDATE, Optimizer, set_slice
from dragon_ms.train.optim.rates import Rates
from dragon_ms.train.setup.transfer import Reader
from dragon_ms.train.step.carried_state import CarriedState
from dragon_ms.train.step.compile_cache import compile_cache
from dragon_ms.train.step.graph import StepGraph
from dragon_ms.train.step.sink import DeviceQueue

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class StepResult:
    loss: float  # the mean over the unmasked tokens of the global batch
    grad_norm: float  # before clipping
    skipped: bool
    loss_scale: float
    density: tuple[float, float] | None  # the non-zero shares of x and y


class PieceResult(NamedTuple):
    loss: Tensor | None  # None where another rank reports it
    density: Tensor | None
    state: FlatState
    norm: Tensor | None  # of the step's gradient, after its last piece


class TrainStep:
    """Owns the model, the optimizer and the carried state. Its weights are unset until `load_weights` or `restore`.

    This class trains in one process. `make_step` picks the one that a job's layout needs.
    """

    def __init__(self, config: Config, settings: Architecture, world: World, backend: Backend | None = None) -> None:
        self._config, self._settings, self._world, self._backend = config, settings, world, backend
        self.layout = Layout.from_config(config.with_model(settings), world.size)
        self._place = self.layout.place(world.rank)
        own_rows = config.global_batch_size // self.layout.data
        self.rows = np.arange(own_rows) + self._place.replica * own_rows  # of the global batch
        self.reads_data = True

        length, training = settings.seq_length, config.training
        self._segment = spans(length, length // self.layout.context)[self._place.segment]
        self._micro_batches = spans(own_rows, own_rows if self.layout.stages > 1 else config.runner_config.batch_size)
        self._chunks = spans(length, training.tbptt_chunk_size) if training.tbptt_chunk_size else [self._segment]
        self._piece_count = len(self._micro_batches) * len(self._chunks)
        self._persists = training.tbptt_persist_across_steps
        specs = named_state_specs(settings) if self._persists or len(self._chunks) > 1 else {}
        self._state = CarriedState(specs, config.global_batch_size, len(self._micro_batches), self.layout, self._place)

        self._scaler = LossScaler(config.loss_scale)
        self._updates = 0
        # Near 1 / tokens, for gradients of the usual size; a power of two, so that the weights add up exactly.
        self._token_weight = 2.0 ** -math.ceil(math.log2(config.global_batch_size * length))
        self._queue: DeviceQueue | None = None
        self._build()
        self._scalars = self._graph.scalars

    def _build(self) -> None:
        self.model = replicated_model(self._settings, self.layout, self._backend)
        self._weights = self.model.weights()
        self._optimizer = Optimizer(self.model, self._weights, self._config)
        self._graph = self._make_graph()
        self._scorer = Scorer(self.model, self._config.runner_config.batch_size, self._config.training.tbptt_chunk_size)

    def _make_graph(self) -> nn.Cell:
        return StepGraph(LanguageLoss(self.model), self._optimizer, self._piece_count > 1)

    def sink(self) -> None:
        """Has the graph take its pieces from the device's queue, where that is possible."""
        if self._config.context.device_target == "CPU":
            logger.info("sink_mode is off: a CPU has no device queue")
        elif self._state.specs or self._config.context.mode != 0:
            logger.info("sink_mode is off: it needs a compiled graph that carries no state from piece to piece")
        else:
            self._queue = DeviceQueue(self._blank_piece())
            self._graph = self._queue.connect(self._graph)

    def compile(self) -> list[int]:
        """Compiles the step's graphs ahead of their first use, and tells how often a step runs each."""
        self._graph.compile(*self._blank_inputs())
        return [self._piece_count]

    def allocate(self) -> None:
        """Gives the weights their memory. Whole weights get it as they are loaded."""

    def __call__(self, batch: Batch | None, step: int, rates: Rates | float) -> StepResult:
        """One update from this rank's rows of a global batch. Every rank gets the whole job's result."""
        batch = batch or self._blank_batch()
        loss_scale = self._scaler.value
        weights = batch["loss_mask"] * np.float32(self._token_weight * loss_scale)
        (total_weight,) = self._world.sum([self._own_share(weights)])
        weights = weights * batch.get("loss_factors", np.float32(1))  # signed, so they do not count in the mean
        columns = [{**batch, "loss_mask": weights}[column] for column in LOSS_COLUMNS]
        keys = token_keys(self._config.seed, step, self.rows, self._settings.seq_length)
        scalars = self._optimizer.prepare(rates, self._updates + 1, total_weight)
        loss_sum, norm, density = self._add_up(self._run_pieces([*columns, keys], scalars))

        loss, skipped = loss_sum / (total_weight or 1), not math.isfinite(norm)
        if not skipped:
            self._optimizer.finish()
        self._updates += not skipped
        self._scaler.update(skipped)
        if not math.isfinite(loss):  # a spoilt state would spoil every later step
            self._state.clear()
        return StepResult(loss, norm, skipped, loss_scale, density)

    def _own_share(self, weights: np.ndarray) -> float:
        """This rank's term in a sum over the global batch, to which ranks with the same tokens add once."""
        counts = self._place.stage == 0 and self._place.shard == 0
        return float(weights[:, self._segment].sum(dtype=np.float64)) if counts else 0.0

    def _run_pieces(self, arrays: list[np.ndarray], scalars: np.ndarray) -> list[PieceResult]:
        """Reads no result, so that a device need not wait for the host between pieces."""
        if self._queue:
            for rows in self._micro_batches:
                self._queue.put(self._cut(arrays, rows, self._segment))
        results: list[PieceResult] = []
        for index, rows in enumerate(self._micro_batches):
            state = self._state.starts[index]
            for tokens in self._chunks:
                is_last = len(results) + 1 == self._piece_count
                set_slice(self._scalars, scalars if is_last else NO_UPDATE)
                inputs = [] if self._queue else [*map(Tensor, self._cut(arrays, rows, tokens)), *state]
                result = self._run_piece(inputs, is_last)
                state = result.state
                results.append(result._replace(state=()))
            if self._persists:
                self._state.starts[index] = state
        return results

    def _cut(self, arrays: Sequence[np.ndarray], rows: slice, tokens: slice) -> list[np.ndarray]:
        return [np.ascontiguousarray(array[rows, tokens]) for array in arrays]

    def _run_piece(self, inputs: Sequence[Tensor], is_last: bool) -> PieceResult:
        with compile_cache(self._config, self.model.implementations(), self._graph, inputs):
            (loss, density, state), norm = self._graph(*inputs)
        return PieceResult(loss, density, state, norm)

    def _add_up(self, results: list[PieceResult]) -> tuple[float, float, tuple[float, float] | None]:
        """The job's summed loss, gradient norm and mean densities."""
        totals = np.zeros(4)  # the loss, then the densities times their tokens, then those tokens
        for result, tokens in zip(results, self._chunks * len(self._micro_batches), strict=True):
            if result.loss is not None:
                totals[0] += result.loss.asnumpy().item()
            if isinstance(result.density, Tensor):
                totals[1:] += np.append(result.density.asnumpy(), 1) * (tokens.stop - tokens.start)
        norm = results[-1].norm
        assert norm is not None
        grad_norm = norm.asnumpy().item()  # waits for the graph's collectives, which must end before the host's begin
        loss_sum, x, y, tokens_seen = self._world.sum(totals)
        return loss_sum, grad_norm, (x / tokens_seen, y / tokens_seen) if tokens_seen else None

    def evaluate(self, batch: Batch | None) -> tuple[float, float]:
        """The summed loss and the number of scored tokens of a global batch, given this rank's rows of it."""
        assert batch is not None
        loss, tokens = self._world.sum(self._scorer(batch))
        return loss, tokens

    def _blank_batch(self) -> Batch:
        """All that a middle stage needs to know of a batch: positions count from 0, and nothing is reset."""
        zeros = np.zeros((len(self.rows), self._settings.seq_length), np.int32)
        positions = zeros + np.arange(self._settings.seq_length, dtype=np.int32)
        return dict.fromkeys(LOSS_COLUMNS, zeros) | {"loss_mask": zeros.astype(np.float32), "position_ids": positions}

    def _blank_piece(self) -> list[np.ndarray]:
        batch = self._blank_batch()
        keys = batch["resets"]  # of the same shape and type
        return self._cut([*(batch[column] for column in LOSS_COLUMNS), keys], self._micro_batches[0], self._chunks[0])

    def _blank_inputs(self) -> list[Tensor]:
        return [] if self._queue else [*map(Tensor, self._blank_piece()), *self._state.empty]

    def load_weights(self, read: Reader) -> None:
        self._load(self._weights, read)

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the slices that this rank holds."""
        return {name: tuple(weight.shape) for name, weight in self._weights.items()}

    def waiting_state_bytes(self) -> int:
        """The carried state of the micro-batches that are not being computed."""
        waiting = len(self._micro_batches) - 1 if self._persists else 0
        return waiting * sum(tensor.nbytes for tensor in self._state.empty)

    def tensors(self) -> dict[str, Shard]:
        """What a checkpoint holds. On CPU these are views, which the next step overwrites."""
        parameters = self._weights | self._optimizer.moments()
        tensors = {name: self._placement(value).wrap(value.asnumpy()) for name, value in parameters.items()}
        return tensors | (self._state.tensors() if self._persists else {})

    def counters(self) -> dict[str, Any]:
        """The rest of a checkpoint, as JSON."""
        return {"updates": self._updates, "loss_scale": self._scaler.value, "clean_steps": self._scaler.clean_steps}

    def restore(self, read: Reader, counters: Mapping[str, Any]) -> None:
        self._load(self._weights | self._optimizer.moments(), read)
        if self._persists:
            self._state.restore(read)
        self._updates = counters["updates"]
        self._scaler.restore(counters["loss_scale"], counters["clean_steps"])

    def _load(self, parameters: Mapping[str, Parameter], read: Reader) -> None:
        for name, parameter in parameters.items():
            set_slice(parameter, read(name, self._placement(parameter).box))

    def _placement(self, parameter: Parameter) -> Placement:
        return Placement.whole(parameter.shape)


def step_class(world: World) -> type[TrainStep]:
    if world.size == 1:
        return TrainStep
    from dragon_ms.train.step.parallel_steps import PartitionedStep, ReplicaStep

    return PartitionedStep if world.partitioned else ReplicaStep


def make_step(config: Config, settings: Architecture, world: World, backend: Backend | None = None) -> TrainStep:
    step = step_class(world)(config, settings, world, backend)
    if config.runner_config.sink_mode and config.run_mode != "eval":
        step.sink()
    step.allocate()
    return step
