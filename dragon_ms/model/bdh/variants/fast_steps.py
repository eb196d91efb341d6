from mindspore import Tensor, nn

from dragon_ms.model.bdh.row_ops import RowOps
from dragon_ms.model.bdh.variants.copies import TOKENS, Copies
from dragon_ms.model.language_model import TokenMetadata, token_metadata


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
