"""Manifold-constrained hyper-connections: n residual streams, mixed by a doubly stochastic matrix."""

from collections.abc import Mapping

import mindspore as ms
from mindspore import Parameter, Tensor, nn, ops

from dragon_ms.config.model.bdh import BDHSettings
from dragon_ms.config.model.connectors import HyperConnections
from dragon_ms.model.bdh.block import Site
from dragon_ms.model.bdh.norm import Norm
from dragon_ms.model.bdh.row_ops import RowOps, StreamDropout
from dragon_ms.model.bdh.variants.copies import ROWS, Copies
from dragon_ms.model.language_model import TokenMetadata, token_metadata
from dragon_ms.model.state import LayerState
from dragon_ms.ops.core.axes import over
from dragon_ms.ops.core.product import Product

_LEAST_MEAN_SQUARE = 1e-12


class Sinkhorn(nn.Cell):
    """From logits [B, T, n, n] to matrices whose rows and columns sum to 1."""

    def __init__(self, mhc: HyperConnections, axes: str) -> None:
        super().__init__()
        self.iterations, self.tau, self.rows = mhc.mhc_iters, mhc.mhc_tau, RowOps(axes)
        self.each_row, self.each_column = over(ops.LogSoftmax(3), axes), over(ops.LogSoftmax(2), axes)

    def construct(self, logits: Tensor) -> Tensor:
        logits = self.rows.times(logits, 1 / self.tau)
        for _ in range(self.iterations):
            logits = self.each_column(self.each_row(logits))
        return self.rows.exp(logits)


class StaticCoefficients(nn.Cell):
    """P and O [B, T, views, n] and C [B, T, n, n], the same for all tokens. P alone if outputs replace the streams."""

    def __init__(self, settings: BDHSettings, weights: Mapping[str, Parameter]) -> None:
        super().__init__()
        self.pre, self.post = weights["mhc.h_pre_logits"], weights.get("mhc.h_post_logits")
        self.res, self.sinkhorn = weights.get("mhc.h_res_logits"), Sinkhorn(settings.mhc, "____")
        self.rows, self.softmax = RowOps("b___"), over(ops.Softmax(3), "____")

    def construct(self, streams: Tensor) -> tuple[Tensor, ...]:
        rows = self.rows
        corner = rows.along(rows.along(ops.stop_gradient(streams), 3, 0, 1), 2, 0, 1)
        zeros = ops.stop_gradient(rows.times(corner, 0.0))  # [B, T, 1, 1], sliced like the streams
        pre = rows.shift(zeros, self.softmax(_for_all_tokens(self.pre)))
        if self.res is None:
            return (pre,)
        post, carry = self.softmax(_for_all_tokens(self.post)), self.sinkhorn(_for_all_tokens(self.res))
        return pre, rows.shift(zeros, post), rows.shift(zeros, carry)


class _Drift(nn.Cell):
    """sigmoid(gate) times the features' product with a weight, and the bias that goes with it."""

    def __init__(self, weights: Mapping[str, Parameter], name: str) -> None:
        super().__init__()
        self.weight, self.bias = weights[f"mhc.{name}_weight"], weights[f"mhc.{name}_bias"]
        self.gate, self.gates_bias = weights[f"mhc.{name}_dynamic_gate"], name != "carry"
        self.rows, self.shared = RowOps("b___"), RowOps("____")
        self.product = Product("r_", "__", "float32")

    def construct(self, features: Tensor) -> Tensor:
        batch, length, _, width = features.shape
        drive = self.product(features.reshape(-1, width), self.weight).reshape(batch, length, 1, -1)
        gate, bias = self.shared.sigmoid(_for_all_tokens(self.gate)), _for_all_tokens(self.bias)
        return self.rows.shift(
            self.rows.scale(drive, gate), self.shared.multiply(gate, bias) if self.gates_bias else bias
        )


class DynamicCoefficients(nn.Cell):
    """P and O [B, T, 1, n] and C [B, T, n, n], which follow each token's streams."""

    def __init__(self, settings: BDHSettings, weights: Mapping[str, Parameter]) -> None:
        super().__init__()
        self.pre, self.post = weights["mhc.h_pre_logits"], weights["mhc.h_post_logits"]
        self.alpha, self.beta, self.carry = _Drift(weights, "alpha"), _Drift(weights, "beta"), _Drift(weights, "carry")
        self.rows, self.sinkhorn = RowOps("b___"), Sinkhorn(settings.mhc, "b___")

    def construct(self, streams: Tensor) -> tuple[Tensor, ...]:
        rows, (batch, length, count, _) = self.rows, streams.shape
        joined = streams.reshape(batch, length, 1, -1)
        mean_square = rows.at_least(rows.mean(rows.multiply(joined, joined), 3), _LEAST_MEAN_SQUARE)
        features = rows.multiply(joined, rows.rsqrt(mean_square))
        pre = rows.sigmoid(rows.shift(self.alpha(features), _for_all_tokens(self.pre)))
        post = rows.sigmoid(rows.shift(self.beta(features), _for_all_tokens(self.post)))
        return pre, post, self.sinkhorn(self.carry(features).reshape(batch, length, count, count))


def _for_all_tokens(weight: Tensor) -> Tensor:
    return weight.reshape((1,) * (4 - weight.ndim) + weight.shape)


class Views(nn.Cell):
    """Runs a layer on [B, T, views, D] with the views as further rows, each with its own state."""

    def __init__(self, inner: nn.Cell, count: int) -> None:
        super().__init__()
        self.inner, self.count, self.copies = inner, count, Copies(count, ROWS)
        self.swap = over(ops.Transpose(), "b___")

    def construct(
        self, u: Tensor, state: LayerState | None, tokens: TokenMetadata
    ) -> tuple[Tensor, LayerState | None, Tensor]:
        batch, length, _, width = u.shape
        if self.count == 1:
            z, state, density = self.inner(u.reshape(batch, length, width), state, tokens)
            return z.reshape(u.shape), state, density
        copies, keys = self.copies, None if tokens["dropout_keys"] is None else self.copies.keys(tokens["dropout_keys"])
        tokens = token_metadata(
            copies(tokens["input_ids"]),
            copies(tokens["positions"]),
            copies(tokens["resets"]),
            copies(tokens["lengths"]),
            keys,
        )
        z, state, density = self.inner(self.swap(u, (0, 2, 1, 3)).reshape(-1, length, width), state, tokens)
        return self.swap(z.reshape(batch, self.count, length, width), (0, 2, 1, 3)), state, density


@HyperConnections.built_by
class HyperConnectedLayer(nn.Cell):
    """
    o = Layer(P z)              for each view
    z = Norm(C^T z + O^T o)     for the streams z [n, D]

    The first such layer copies its input into the streams, and the last gives their mean.
    """

    def __init__(self, inner: nn.Cell, site: Site) -> None:
        super().__init__()
        settings, weights, backend, index, _ = site
        mhc, layers = settings.mhc, settings.mhc.layers(settings.n_layer)
        self.is_first, self.is_last = index == layers[0], index == layers[-1]
        self.views, self.rows = Views(inner, mhc.views), RowOps("b___")
        self.coefficients = (DynamicCoefficients if mhc.is_dynamic else StaticCoefficients)(settings, weights)
        self.spread = ops.zeros((mhc.num_streams, settings.n_embd), ms.float32)
        self.first_offsets = weights.get("mhc.stream_bootstrap_bias", self.spread)
        self.dropout = StreamDropout(settings, mhc.dropout, index, mhc.num_streams * settings.n_embd)
        self.norm = Norm(settings, weights, backend, "b__d")

    def construct(
        self, z: Tensor, state: LayerState | None, tokens: TokenMetadata
    ) -> tuple[Tensor, LayerState | None, Tensor]:
        rows = self.rows
        if self.is_first:
            z = rows.shift(z.reshape((*z.shape[:2], 1, -1)), _for_all_tokens(self.first_offsets))
        coefficients = self.coefficients(z)
        outputs, state, density = self.views(rows.product(coefficients[0], z), state, tokens)
        if len(coefficients) == 1:
            z = rows.shift(outputs, _for_all_tokens(self.spread))
        else:
            z = rows.add(rows.transposed_product(coefficients[2], z), rows.transposed_product(coefficients[1], outputs))
        z = self.norm(self.dropout(z, tokens["dropout_keys"]))
        return rows.mean(z, 2).reshape((*z.shape[:2], -1)) if self.is_last else z, state, density
