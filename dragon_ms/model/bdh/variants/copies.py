"""Copies of each token, for fast steps, or of each row, for the views of hyper-connections."""

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from dragon_ms.model.bdh.row_ops import RowOps
from dragon_ms.model.language_model import TokenMetadata, token_metadata
from dragon_ms.ops.core.dropout import MODULUS

ROWS, TOKENS = 0, 1
# Copy i multiplies dropout's random numbers by a power of this. Its first 32 powers give nearly independent masks.
_KEY_MULTIPLIER = 11277
_MOST_FAST_STEPS = 16


class Copies(nn.Cell):
    """Lays `count` copies of each entry of a tensor [B, ...] side by side along `axis`."""

    def __init__(self, count: int, axis: int) -> None:
        super().__init__()
        self.count, self.axis, self.rows = count, axis, RowOps("b___")
        stride = 1 if axis == TOKENS else _MOST_FAST_STEPS
        multipliers = [pow(_KEY_MULTIPLIER, copy * stride, MODULUS) for copy in range(count)]
        self.key_multipliers = Tensor(np.reshape(multipliers, (1, 1, count, 1)), ms.int32)
        self.first_only = Tensor(np.eye(count)[0].reshape(1, 1, count, 1), ms.int32)

    def scaled(self, values: Tensor, factors: Tensor) -> Tensor:
        """[B, T or 1, copies, the rest]."""
        entries = values.shape[1] if self.axis == TOKENS else 1
        return self.rows.scale(values.reshape(values.shape[0], entries, 1, -1), factors)

    def folded(self, copies: Tensor, shape: tuple[int, ...]) -> Tensor:
        return copies.reshape((*shape[: self.axis], shape[self.axis] * self.count, *shape[self.axis + 1 :]))

    def construct(self, values: Tensor) -> Tensor:
        return self.folded(self.scaled(values, ops.ones((1, 1, self.count, 1), values.dtype)), values.shape)

    def once(self, flags: Tensor) -> Tensor:
        """Only the first copy keeps its flag."""
        return self.folded(self.scaled(flags, self.first_only), flags.shape)

    def keys(self, keys: Tensor) -> Tensor:
        """Dropout keys that give each copy a mask of its own."""
        rows, column = self.rows, keys.reshape((*keys.shape, 1, 1))
        high = rows.modulo(self.scaled(rows.quotient(column, MODULUS), self.key_multipliers), MODULUS)
        low = rows.modulo(self.scaled(rows.modulo(column, MODULUS), self.key_multipliers), MODULUS)
        return self.folded(rows.add(rows.times(high, MODULUS), low), keys.shape)


class FastSteps(nn.Cell):
    """Passing each token through the stack R times is reading each token R times, at one position."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.count, self.repeat = count, Copies(count, TOKENS)
        self.by_row, self.by_pass = RowOps("b"), RowOps("b___")

    def construct(self, tokens: TokenMetadata) -> TokenMetadata:
        repeat, lengths = self.repeat, self.by_row.times(tokens["lengths"], self.count)
        keys = None if tokens["dropout_keys"] is None else repeat.keys(tokens["dropout_keys"])
        return token_metadata(
            repeat(tokens["input_ids"]), repeat(tokens["positions"]), repeat.once(tokens["resets"]), lengths, keys
        )

    def one_pass(self, values: Tensor, index: int) -> Tensor:
        """Not a strided slice, whose gradient fails on CPU."""
        batch, length = values.shape[0], values.shape[1] // self.count
        passes = values.reshape(batch, length, self.count, -1)
        return self.by_pass.along(passes, 2, index, index + 1).reshape((batch, length, *values.shape[2:]))

    def first_pass(self, values: Tensor) -> Tensor:
        return self.one_pass(values, 0)

    def last_pass(self, vectors: Tensor) -> Tensor:
        return self.one_pass(vectors, self.count - 1)

    def undo(self, tokens: TokenMetadata) -> TokenMetadata:
        """One entry for each token again."""
        first, lengths = self.first_pass, self.by_row.quotient(tokens["lengths"], self.count)
        keys = None if tokens["dropout_keys"] is None else first(tokens["dropout_keys"])
        return token_metadata(
            first(tokens["input_ids"]), first(tokens["positions"]), first(tokens["resets"]), lengths, keys
        )
