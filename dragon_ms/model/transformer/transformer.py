"""The Transformer language model."""

from collections.abc import Mapping, Sequence

import mindspore as ms
from mindspore import Parameter, Tensor, nn, ops

from dragon_ms.config.model.transformer import TransformerSettings
from dragon_ms.model.language_model import Head, LanguageModel, TokenMetadata
from dragon_ms.model.state import LayerState
from dragon_ms.model.transformer.attention import Attention
from dragon_ms.model.weights import weight_specs
from dragon_ms.ops.backends import Backend
from dragon_ms.ops.common import NormSpec
from dragon_ms.ops.core.axes import over
from dragon_ms.ops.core.product import Product

Weights = Mapping[str, Parameter]


class RmsNorm(nn.Cell):
    def __init__(self, settings: TransformerSettings, gain: Parameter, backend: Backend) -> None:
        super().__init__()
        self.gain, self.no_shift = gain, ops.zeros(settings.n_embd, ms.float32)
        self.normalise = backend.build(NormSpec(axes="bsd", centred=False, eps=settings.rms_norm_eps))

    def construct(self, z: Tensor) -> Tensor:
        return self.normalise(z, self.gain, self.no_shift)


class FeedForward(nn.Cell):
    """(silu(z gate) * (z up)) down."""

    def __init__(self, settings: TransformerSettings, weights: Weights) -> None:
        super().__init__()
        self.gate, self.up, self.down = weights["mlp.gate_proj"], weights["mlp.up_proj"], weights["mlp.down_proj"]
        self.expand = Product("rd", "df", settings.compute_dtype)
        self.contract = Product("rf", "fd", settings.compute_dtype)
        self.sigmoid, self.multiply = over(ops.Sigmoid(), "rf"), over(ops.Mul(), "rf", "rf")

    def construct(self, z: Tensor) -> Tensor:
        tokens = z.reshape(-1, z.shape[-1])
        gate = self.expand(tokens, self.gate)
        units = self.multiply(self.multiply(gate, self.sigmoid(gate)), self.expand(tokens, self.up))
        return self.contract(units, self.down).reshape(z.shape)


class Layer(nn.Cell):
    """Takes what a BDH layer takes. It has no dropout, and no density to report."""

    def __init__(self, settings: TransformerSettings, weights: Weights, backend: Backend) -> None:
        super().__init__()
        self.attention_norm = RmsNorm(settings, weights["attention_norm"], backend)
        self.mlp_norm = RmsNorm(settings, weights["mlp_norm"], backend)
        self.attention, self.mlp = Attention(settings, weights), FeedForward(settings, weights)
        self.add = over(ops.Add(), "bsd", "bsd")

    def construct(
        self, z: Tensor, state: LayerState | None, tokens: TokenMetadata
    ) -> tuple[Tensor, LayerState | None, None]:
        read, state = self.attention(
            self.attention_norm(z), state, tokens["positions"], tokens["resets"], tokens["lengths"]
        )
        z = self.add(z, read)
        return self.add(z, self.mlp(self.mlp_norm(z))), state, None


class Embedding(nn.Cell):
    def __init__(self, table: Parameter) -> None:
        super().__init__()
        self.table, self.look_up = table, over(ops.Gather(), "vd", "bt")

    def construct(self, input_ids: Tensor) -> Tensor:
        return self.look_up(self.table, input_ids, 0)


class NormedHead(nn.Cell):
    def __init__(self, settings: TransformerSettings, weights: Weights, backend: Backend) -> None:
        super().__init__()
        self.norm, self.head = RmsNorm(settings, weights["final_norm"], backend), Head(settings, weights, backend)

    def logits(self, z: Tensor) -> Tensor:
        return self.head.logits(self.norm(z))

    def construct(self, z: Tensor, labels: Tensor, loss_weights: Tensor) -> Tensor:
        return self.head(self.norm(z), labels, loss_weights)


@TransformerSettings.built_by
class Transformer(LanguageModel):
    """Each layer has its own weights, so each stage of a pipeline holds only its layers'."""

    def __init__(
        self,
        settings: TransformerSettings,
        stage_of_layer: Sequence[int] | None = None,
        backend: Backend | None = None,
        whole_history: bool = False,
    ) -> None:
        super().__init__(settings, stage_of_layer, backend)
        weights = self.new_weights(weight_specs(settings))
        layers = [
            {name: weights[f"layers.{index}.{name}"] for name in settings.layer_weights()}
            for index in range(settings.n_layer)
        ]
        self.embedding = Embedding(weights["embed"])
        self.blocks = nn.CellList([Layer(settings, layer, self.backend) for layer in layers])
        self.head = NormedHead(settings, weights, self.backend)
        self.stage_weights = {0: weights}
        for name, parameter in weights.items():
            parameter.name = name
