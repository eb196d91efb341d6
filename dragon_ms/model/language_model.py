"""What every architecture's Cell offers to training and to generation."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, nn, ops
from mindspore.common.initializer import initializer
from mindspore.nn.utils import no_init_parameters
from numpy.typing import NDArray

from dragon_ms.config.model.architecture import Architecture
from dragon_ms.config.model.specs import WeightSpec
from dragon_ms.errors import DragonError
from dragon_ms.model.state import GraphStepper, LayerState, State, Stepper, check_state, layer_state_specs
from dragon_ms.model.weights import check_fit, weight_specs
from dragon_ms.ops.backends import Backend, new_backend
from dragon_ms.ops.common import CrossEntropySpec
from dragon_ms.ops.core.axes import over
from dragon_ms.ops.core.product import Product


class TokenMetadata(TypedDict):
    """What a layer is told of its tokens: `z, state, density = layer(z, state, tokens)`.

    It is a dict because a graph that makes a NamedTuple calls back into Python, and loses its shapes.
    """

    input_ids: Tensor  # [B, T]; None inside a layer that runs on pooled tokens
    positions: Tensor  # [B, T]
    resets: Tensor  # [B, T]: 1 where the state is cleared before the token
    lengths: Tensor  # [B]: the tokens beyond are padding
    dropout_keys: Tensor | None  # [B, T]; None turns dropout off


def token_metadata(
    input_ids: Tensor, positions: Tensor, resets: Tensor, lengths: Tensor, dropout_keys: Tensor | None
) -> TokenMetadata:
    return {
        "input_ids": input_ids,
        "positions": positions,
        "resets": resets,
        "lengths": lengths,
        "dropout_keys": dropout_keys,
    }


class Head(nn.Cell):
    def __init__(self, settings: Architecture, weights: Mapping[str, Parameter], backend: Backend) -> None:
        super().__init__()
        self.weight, dtype = weights["lm_head"], settings.compute_dtype
        self.product = Product("rd", "dv", dtype)
        self.cross_entropy = backend.build(CrossEntropySpec(vocabulary=self.weight.shape[1], compute_dtype=dtype))
        self.weigh, self.sum = over(ops.Mul(), "bt", "bt"), over(ops.ReduceSum(), "bt")

    def logits(self, z: Tensor) -> Tensor:
        return self.product(z.reshape(-1, z.shape[-1]), self.weight).reshape((*z.shape[:2], -1))

    def construct(self, z: Tensor, labels: Tensor, loss_weights: Tensor) -> Tensor:
        """The sum of each token's cross-entropy times its weight."""
        return self.sum(self.weigh(self.cross_entropy(z, self.weight, labels), loss_weights))


class LanguageModel(nn.Cell):
    """`logits, state = model(input_ids, state)`. The weights hold no memory until they are loaded.

    A subclass builds `embedding`, `blocks`, `head` and `stage_weights`, the first of which holds every weight.
    `stage_of_layer` lays it out for a pipeline, and `whole_history` makes a layer pass on all that the earlier ones
    have added to the stream, also what no later one reads.
    """

    reports_density = False  # whether `hidden` passes on the layers' shares of firing neurons
    has_connector = False  # whether layers pass on more than one plain stream
    stage_weights: dict[int, dict[str, Parameter]]

    def __init__(self, settings: Architecture, stage_of_layer: Sequence[int] | None, backend: Backend | None) -> None:
        super().__init__(auto_prefix=False)
        self.stage_of_layer = tuple(stage_of_layer or [0] * settings.n_layer)
        self.settings, self.backend = settings, backend or new_backend(settings.fused_kernels)
        self.state_specs = layer_state_specs(settings)
        self.state_shapes = tuple(
            tuple((spec.shape(1), getattr(ms, spec.dtype)) for spec in specs) for specs in self.state_specs
        )

    def new_weights(self, specs: Mapping[str, WeightSpec]) -> dict[str, Parameter]:
        with no_init_parameters():
            return {
                name: Parameter(initializer("zeros", spec.shape, ms.float32), requires_grad=spec.trainable)
                for name, spec in specs.items()
            }

    def weights(self) -> dict[str, Parameter]:
        return self.stage_weights[0]

    def weights_of_stage(self, stage: int) -> dict[str, Parameter]:
        """Those that a pipeline stage holds."""
        homes: dict[str | int, int] = {"embedding": 0, "head": max(self.stage_of_layer)}
        homes.update(enumerate(self.stage_of_layer))
        weights, specs = self.weights() | self.stage_weights.get(stage, {}), weight_specs(self.settings)
        return {name: weights[name] for name, spec in specs.items() if spec.is_shared or homes[spec.placement] == stage}

    def packing(self, border: int) -> tuple[nn.Cell | None, nn.Cell | None]:
        """If this layer receives several tensors: the Cells that join them into one, and that part them again."""
        return None, None

    def load_weights(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        """Replace all weights, or none of them if one does not fit."""
        check_fit(self.settings, {name: array.shape for name, array in arrays.items()})
        for weights in self.stage_weights.values():
            for name, parameter in weights.items():
                parameter.set_data(Tensor(np.asarray(arrays[name], np.float32).reshape(parameter.shape)))

    def export_weights(self) -> dict[str, NDArray[np.float32]]:
        specs = weight_specs(self.settings)
        return {
            name: value.asnumpy().reshape(specs[name].export_shape).copy() for name, value in self.weights().items()
        }

    def implementations(self) -> dict[str, str]:
        """The one that each operator runs in."""
        return dict(self.backend.chosen)

    def initial_state(self, batch: int) -> State:
        return State(ops.zeros(batch, ms.int32), self.empty_layers(batch))

    def empty_layers(self, batch: int) -> tuple[LayerState, ...]:
        layers: tuple[LayerState, ...] = ()
        for tensors in self.state_shapes:
            layers += (tuple([ops.zeros((batch * one[0][0], *one[0][1:]), one[1]) for one in tensors]),)
        return layers

    def stepper(self, state: State) -> Stepper:
        """Continues from `state` one token at a time."""
        check_state(self.state_specs, state)
        return self.new_stepper(State(*state))

    def new_stepper(self, state: State) -> Stepper:
        """The fastest that suits this model, for a state that has been checked."""
        return GraphStepper(self, state)

    def expand(self, tokens: TokenMetadata) -> TokenMetadata:
        """The tokens that the layers read."""
        return tokens

    def contract(self, z: Tensor) -> Tensor:
        """From what the last layer gives to one vector for each of the original tokens."""
        return z

    def hidden(
        self, tokens: TokenMetadata, states: tuple[LayerState, ...] | None
    ) -> tuple[Tensor, tuple[LayerState, ...], tuple[Tensor, ...]]:
        """The only forward pass: the head's input [B, T, D], and each layer's next state and density.

        Without `states` the layers start empty and give none. A pipeline asks for neither states nor densities, since
        MindSpore cannot cut a graph in which the stages' results meet in a tuple.
        """
        tokens = self.expand(tokens)
        z = self.embedding(tokens["input_ids"])
        next_states: tuple[LayerState, ...] = ()
        densities: tuple[Tensor, ...] = ()
        for index, layer in enumerate(self.blocks):
            z, state, density = layer(z, None if states is None else states[index], tokens)
            if states is not None:
                next_states += (state,)
            if self.reports_density:
                densities += (density,)
        return self.contract(z), next_states, densities

    def construct(self, input_ids: Tensor, state: Any = None, lengths: Tensor | None = None) -> tuple[Tensor, Any]:
        batch, length = input_ids.shape
        position, layers = (ops.zeros(batch, ms.int32), self.empty_layers(batch)) if state is None else state
        lengths = ops.full((batch,), length, dtype=ms.int32) if lengths is None else lengths
        positions = position.reshape(batch, 1) + ops.arange(length, dtype=ms.int32)
        z, layers, _ = self.hidden(
            token_metadata(input_ids, positions, ops.zeros_like(positions), lengths, None), layers
        )
        return self.head.logits(z), (position + lengths, layers)

    def __call__(
        self, input_ids: Tensor, state: State | None = None, lengths: Tensor | None = None
    ) -> tuple[Tensor, State]:
        """Logits [B, T, V] for `input_ids` [B, T]. Tokens past a row's entry in `lengths` [B] leave its state alone."""
        input_ids = self._checked_ids(input_ids)
        batch, length = input_ids.shape
        state = self.initial_state(batch) if state is None else state
        check_state(self.state_specs, state, batch)
        lengths = _checked_lengths(np.full(batch, length) if lengths is None else lengths, batch, length)
        # A tuple that is not marked mutable is a constant, and each new value would compile a new graph.
        logits, (position, layers) = super().__call__(input_ids, ms.mutable(tuple(state)), lengths)
        return logits, State(position, layers)

    def _checked_ids(self, input_ids: Any) -> Tensor:
        ids, vocabulary = _rectangular("input_ids", input_ids), self.settings.vocab_size or 0
        if ids.ndim != 2 or ids.size == 0 or ids.dtype.kind not in "iu":
            raise DragonError(
                f"input_ids must be integers of shape [batch, tokens], not {ids.dtype} {list(ids.shape)}."
            )
        outside = ids[(ids < 0) | (ids >= vocabulary)]
        if outside.size:
            raise DragonError(f"Token id {outside[0]} is outside the model's vocabulary of {vocabulary}.")
        return Tensor(ids.astype(np.int32))


def _rectangular(name: str, values: Any) -> NDArray[Any]:
    try:
        return np.asarray(values)
    except ValueError:
        raise DragonError(f"{name} has rows of different lengths. Pad the shorter rows, and pass lengths.") from None


def _checked_lengths(lengths: Any, batch: int, length: int) -> Tensor:
    values = _rectangular("lengths", lengths)
    if values.shape != (batch,) or not np.isin(values, np.arange(length + 1)).all():
        raise DragonError(f"lengths must hold {batch} numbers from 0 to {length}, not {values.tolist()}.")
    return Tensor(values.astype(np.int32))
