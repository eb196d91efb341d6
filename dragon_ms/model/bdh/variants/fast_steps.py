from mindspore import Tensor, nn

from dragon_ms.model.bdh.row_ops import RowOps
from dragon_ms.model.bdh.variants.copies import TOKENS, Copies

TokenFacts = tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor]
"""What a layer is told of its tokens: positions, resets, lengths, dropout keys and input ids."""


class FastSteps(nn.Cell):
    """Passing each token through the stack R times is reading each token R times, at one position."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.count, self.repeat = count, Copies(count, TOKENS)
        self.by_row, self.by_pass = RowOps("b"), RowOps("b___")

    def construct(
        self, positions: Tensor, resets: Tensor, lengths: Tensor, dropout_keys: Tensor | None, input_ids: Tensor
    ) -> TokenFacts:
        repeat = self.repeat
        keys = None if dropout_keys is None else repeat.keys(dropout_keys)
        return repeat(positions), repeat.once(resets), self.by_row.times(lengths, self.count), keys, repeat(input_ids)

    def one_pass(self, values: Tensor, index: int) -> Tensor:
        """Not a strided slice, whose gradient fails on CPU."""
        batch, length = values.shape[0], values.shape[1] // self.count
        passes = values.reshape(batch, length, self.count, -1)
        return self.by_pass.along(passes, 2, index, index + 1).reshape((batch, length, *values.shape[2:]))

    def first_pass(self, values: Tensor) -> Tensor:
        return self.one_pass(values, 0)

    def last_pass(self, vectors: Tensor) -> Tensor:
        return self.one_pass(vectors, self.count - 1)

    def undo(
        self, positions: Tensor, resets: Tensor, lengths: Tensor, dropout_keys: Tensor | None, input_ids: Tensor
    ) -> TokenFacts:
        """One entry for each token again."""
        keys = None if dropout_keys is None else self.first_pass(dropout_keys)
        lengths = self.by_row.quotient(lengths, self.count)
        return self.first_pass(positions), self.first_pass(resets), lengths, keys, self.first_pass(input_ids)
