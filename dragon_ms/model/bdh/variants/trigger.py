from collections.abc import Sequence

from mindspore import Tensor, nn, ops

from dragon_ms.model.bdh.row_ops import RowOps, joining
from dragon_ms.ops.core.sequence import TokenFlags, counting


class Trigger(nn.Cell):
    """Finds where a sequence of tokens ends, also if it began in an earlier call, but not across a reset.

    The earlier tokens are kept as their ids plus 1, so that the empty state's 0 matches nothing.
    """

    def __init__(self, token_ids: Sequence[int]) -> None:
        super().__init__()
        self.codes = tuple(token + 1.0 for token in token_ids)
        self.rows, self.flags, self.prepend = RowOps("b__"), TokenFlags(), joining("b__", 2, 2)

    def construct(
        self, input_ids: Tensor, resets: Tensor, lengths: Tensor, earlier: tuple[Tensor, ...]
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Flags [B, T, 1], and the next `earlier`: one tensor [B, 1, tokens - 1], or none for a single token."""
        rows, kept, (batch, length) = self.rows, len(self.codes) - 1, input_ids.shape
        codes = rows.plus(rows.floats(input_ids.reshape(batch, 1, length)), 1.0)
        ends = rows.zeros_of(rows.plus(codes, -self.codes[kept]))
        if kept:
            documents = rows.running_sum(self.flags(resets, lengths)[1].reshape(batch, 1, length), 2)
            codes = self.prepend((earlier[0], codes))
            all_documents = self.prepend((rows.times(earlier[0], 0.0), documents))
            for i in range(kept):
                agrees = rows.zeros_of(rows.plus(rows.along(codes, 2, i, i + length), -self.codes[i]))
                ends = rows.multiply(ends, agrees)
            ends = rows.multiply(ends, rows.equal(rows.along(all_documents, 2, 0, length), documents))
            codes = rows.multiply(codes, rows.equal(all_documents, rows.largest(documents, 2)))
            offsets = counting(kept).reshape(1, kept, 1) - counting(kept + length).reshape(1, 1, -1)
            last = rows.zeros_of(rows.shift(rows.floats(lengths.reshape(batch, 1, 1)), offsets))
            earlier = (ops.stop_gradient(rows.sum(rows.multiply(last, codes), 2).reshape(batch, 1, kept)),)
        return ops.stop_gradient(ends.reshape(batch, length, 1)), earlier
