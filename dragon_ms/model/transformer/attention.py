"""Grouped-query attention with RoPE, over a sliding cache. Heads are [B, groups, heads of a group, T, Dh]."""

import math
from collections.abc import Mapping

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, nn, ops

from dragon_ms.config.model.transformer import TransformerSettings
from dragon_ms.model.state import LayerState
from dragon_ms.ops.bdh.linear_attention.rotation import Angles
from dragon_ms.ops.core.axes import over
from dragon_ms.ops.core.product import Product

_HIDDEN_SCORE = -1e30


class Rope(nn.Cell):
    """Turns each value of a head's first half with the one that is half a head further, as Llama does."""

    def __init__(self, settings: TransformerSettings) -> None:
        super().__init__()
        half = settings.head_dim // 2
        frequencies = settings.rope_theta ** (-np.arange(half) / half) / math.tau
        # A sine is odd, so a negative frequency gives the first half its minus sign.
        self.frequencies, self.half = Tensor(np.concatenate([-frequencies, frequencies]), ms.float32), half
        self.angles, self.cos, self.sin = Angles("_"), over(ops.Cos(), "b____"), over(ops.Sin(), "b____")
        self.swap = over(ops.ReverseV2([3]), "bk___")
        self.scale, self.add = over(ops.Mul(), "bk___", "b____"), over(ops.Add(), "bk___", "bk___")

    def construct(self, heads: Tensor, positions: Tensor) -> Tensor:
        rows, groups, _, length, size = heads.shape
        angles = self.angles(positions, self.frequencies).reshape(rows, 1, 1, length, size)
        partners = self.swap(heads.reshape(rows, groups, -1, 2, self.half)).reshape(heads.shape)
        return self.add(self.scale(heads, self.cos(angles)), self.scale(partners, self.sin(angles)))


class Window(nn.Cell):
    """Which keys a query sees: those less than a window before it.

    Each token has a place on a line. A reset moves all later tokens on by a whole window, and an empty place of the
    cache lies a window further back, so one comparison of distances covers every case.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size
        self.count, self.widen = over(ops.CumSum(), "b_"), over(ops.Mul(), "b_", "")
        self.add, self.distance = over(ops.Add(), "b_", ""), over(ops.Sub(), "b____", "b____")
        self.is_later, self.is_too_far = over(ops.Less(), "b____", ""), over(ops.GreaterEqual(), "b____", "")
        self.to_float, self.either = over(ops.Cast(), "b____"), over(ops.Add(), "b____", "b____")
        self.hide = over(ops.Mul(), "b____", "")

    def places(self, resets: Tensor) -> Tensor:
        """Of the call's tokens, from 1, [B, T].

        Not with `arange`: all layers would share that constant, and the partitioner slices it in another stage's graph.
        """
        return self.count(self.add(self.widen(resets, self.size), 1), 1)

    def with_cache(self, filled: Tensor, places: Tensor) -> Tensor:
        cached = ops.arange(1, self.size + 1, dtype=ms.int32) + (filled.astype(ms.int32) - 2) * self.size
        return ops.concat((cached, places), 1)

    def construct(self, places: Tensor, key_places: Tensor) -> Tensor:
        """What is added to the scores, [B, 1, 1, T, keys]."""
        rows = places.shape[0]
        distance = self.distance(places.reshape(rows, 1, 1, -1, 1), key_places.reshape(rows, 1, 1, 1, -1))
        later, too_far = self.is_later(distance, 0), self.is_too_far(distance, self.size)
        hidden = self.either(self.to_float(later, ms.float32), self.to_float(too_far, ms.float32))
        return ops.stop_gradient(self.hide(hidden, _HIDDEN_SCORE))


class Reading(nn.Cell):
    """softmax(q k / sqrt(Dh)) v over each query's window. Only here do tensors grow with the square of the length."""

    def __init__(self, settings: TransformerSettings) -> None:
        super().__init__()
        dtype = settings.compute_dtype
        self.keeps_no_activations = settings.use_flash_attention
        self.window = Window(settings.max_position_embeddings)
        self.temperature, self.scale = settings.head_dim**-0.5, over(ops.Mul(), "bk__", "")
        self.score, self.mix = Product("bk__", "bk__", dtype, transpose_b=True), Product("bk__", "bk__", dtype)
        self.mask, self.softmax = over(ops.Add(), "bk___", "b____"), over(ops.Softmax(), "bk___")

    def construct(self, queries: Tensor, keys: Tensor, values: Tensor, places: Tensor, key_places: Tensor) -> Tensor:
        scores = self.score(self.scale(queries, self.temperature), keys)
        by_head = scores.reshape((*scores.shape[:2], -1, places.shape[1], keys.shape[2]))
        shares = self.softmax(self.mask(by_head, self.window(places, key_places))).reshape(scores.shape)
        return self.mix(shares, values)


class Attention(nn.Cell):
    """softmax(RoPE(q) RoPE(k) / sqrt(Dh)) v. The state, `resets` and `lengths` mean what they do for a BDH memory."""

    def __init__(self, settings: TransformerSettings, weights: Mapping[str, Parameter]) -> None:
        super().__init__()
        dtype = settings.compute_dtype
        self.q_proj, self.k_proj = weights["attention.q_proj"], weights["attention.k_proj"]
        self.v_proj, self.o_proj = weights["attention.v_proj"], weights["attention.o_proj"]
        self.groups, self.head_dim = settings.num_key_value_heads, settings.head_dim
        self.project, self.write = Product("rd", "dk", dtype), Product("rk", "kd", dtype)
        self.heads_first, self.tokens_first = over(ops.Transpose(), "b_k__"), over(ops.Transpose(), "bk___")
        self.rope, self.window = Rope(settings), Window(settings.max_position_embeddings)
        self.read = Reading(settings)

    def heads(self, z: Tensor, weight: Tensor) -> Tensor:
        rows, length, width = z.shape
        flat = self.project(z.reshape(rows * length, width), weight)
        return self.heads_first(flat.reshape(rows, length, self.groups, -1, self.head_dim), (0, 2, 3, 1, 4))

    def next_cache(self, keys: Tensor, values: Tensor, places: Tensor, filled: Tensor, lengths: Tensor) -> LayerState:
        """The window that ends at each row's last real token, from the cache followed by the call's tokens."""
        size = self.window.size
        kept = lengths.reshape(-1, 1) + ops.arange(size, dtype=ms.int32)
        filled = ops.concat((filled, ops.ones((filled.shape[0], places.shape[1] - size), ms.float32)), 1)
        places, filled = ops.gather(places, kept, 1, 1), ops.gather(filled, kept, 1, 1)
        in_sight = (places[:, -1:] - places < size).astype(ms.float32)
        return ops.gather(keys, kept, 2, 1), ops.gather(values, kept, 2, 1), filled * in_sight

    def construct(
        self, z: Tensor, state: LayerState | None, positions: Tensor, resets: Tensor, lengths: Tensor
    ) -> tuple[Tensor, LayerState | None]:
        rows, length, _ = z.shape
        by_group = (rows, self.groups, -1, self.head_dim)
        queries = self.rope(self.heads(z, self.q_proj), positions).reshape(by_group)
        keys = self.rope(self.heads(z, self.k_proj), positions).reshape(by_group)
        values = self.heads(z, self.v_proj).reshape(by_group)
        places = key_places = self.window.places(resets)
        if state is not None:
            keys, values = ops.concat((state[0], keys), 2), ops.concat((state[1], values), 2)
            key_places = self.window.with_cache(state[2], places)
            state = self.next_cache(keys, values, key_places, state[2], lengths)

        read = self.read(queries, keys, values, places, key_places).reshape(
            rows, self.groups, -1, length, self.head_dim
        )
        read = self.tokens_first(read, (0, 3, 1, 2, 4)).reshape(rows * length, -1)
        return self.write(read, self.o_proj).reshape(z.shape), state
