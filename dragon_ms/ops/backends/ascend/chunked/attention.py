"""Launches the products of chunked attention for one call."""

from dragon_ms.ops.backends.ascend.chunked import products
from dragon_ms.ops.backends.ascend.chunked.links import Links, group_count
from dragon_ms.ops.backends.ascend.runner import Array, Runner, type_name
from dragon_ms.ops.backends.ascend.tiles import count, depth_tile, tile

LONGEST_CHUNK = 512


def chunk_size(length: int, keys: int, width: int) -> int:
    """About twice the state's narrower side, where a chunk's scores cost what its states do."""
    return tile(max(128, min(length, 2 * min(keys, width))), LONGEST_CHUNK)


class Chunks:
    """q and k are [H, B, T, K], values [H or 1, B, T, V], and a carried state is [B, H, K, V] in float32."""

    def __init__(self, run: Runner, q: Array, width: int, chunk: int, carried: bool, token_tile: int = 128) -> None:
        self.run, self.dtype, self.carried = run, type_name(q), int(carried)
        self.heads, self.rows, self.length, self.keys = q.shape
        self.groups, self.width = self.heads * self.rows, width
        self.chunk, self.tile = chunk, token_tile
        self.sizes = (self.length, chunk, self.keys, width)
        self.border_count = count(self.length, chunk) - 1 + carried
        side = chunk // self.tile
        self.tile_pairs = self.groups * count(self.length, chunk) * side * (side + 1) // 2

    def scores(self, readers: Array, writers: Array, links: Links) -> Array:
        scores, depth = self.run.empty((self.groups, self.length, self.chunk), self.dtype), readers.shape[-1]
        self.run.launch(
            products.score_chunks, self.tile_pairs, readers, writers, links.marks, scores, self.groups,
            group_count(writers), self.length, self.chunk, depth, TILE=self.tile, DEPTH=depth_tile(depth, self.dtype),
        )  # fmt: skip
        return scores

    def states(
        self, key_rows: Array, weighted: Array, across: Array, first: Array | None, reverse: bool = False
    ) -> tuple[Array | None, Array | None]:
        """The states at the borders, and the one left at the far end. `across` is [G, chunks] or [G, chunks, K]."""
        if self.border_count == 0:
            return None, None
        borders = self.run.empty((self.groups, self.border_count, self.keys, self.width), self.dtype)
        last = None if first is None else self.run.empty(first.shape, "float32")
        down = tile(self.keys, 128)
        self.run.launch(
            products.carry_states, self.groups * count(self.keys, down), key_rows, weighted, across, first, borders,
            last, self.heads, self.rows, *self.sizes, BY_KEY=len(across.shape) == 3, REVERSE=reverse,
            TILE=self.tile, KEYS=down, WIDTH=tile(self.width, 128),
        )  # fmt: skip
        return borders, last

    def read(
        self,
        scores: Array,
        values: Array,
        key_rows: Array,
        borders: Array | None,
        weights: Array,
        reverse: bool = False,
    ) -> Array:
        """[1, H, B, T, V] in float32: one term of the sum over split keys."""
        result = self.run.empty((1, self.heads, self.rows, self.length, self.width), "float32")
        across = tile(self.width, 128)
        self.run.launch(
            products.read_values, self.groups * count(self.length, self.tile) * count(self.width, across), scores,
            values, key_rows, borders, weights, result, group_count(values), *self.sizes, REVERSE=reverse,
            CARRIED=self.carried, TILE=self.tile, KEYS=depth_tile(self.keys, self.dtype), WIDTH=across,
        )  # fmt: skip
        return result

    def key_gradients(
        self,
        d_scores: Array,
        of_q: tuple[Array, Array, Array] = (None, None, None),
        of_k: tuple[Array, Array, Array] = (None, None, None),
    ) -> Array:
        """The gradient of q from (k, weighted d_output, borders), of k from (q, weighted v, d_borders), or the sum."""
        result, across = (
            self.run.empty((self.heads, self.rows, self.length, self.keys), self.dtype),
            tile(self.keys, 128),
        )
        self.run.launch(
            products.key_gradients, self.groups * count(self.keys, across), d_scores, *of_q, *of_k, result, *self.sizes,
            CARRIED=self.carried, TILE=self.tile, KEYS=across, WIDTH=tile(self.width, 128),
        )  # fmt: skip
        return result
