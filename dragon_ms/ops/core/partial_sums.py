"""A fused operator that sums over split heads or neurons gives each rank's sum on an axis of its own.

Adding those with a ReduceSum is what makes the partitioner insert the AllReduce. Declaring the operator's output
replicated instead would compile, run, and be wrong.
"""

from mindspore import Tensor, nn, ops

from dragon_ms.ops.core.axes import over


def parts_held(size: int, whole_size: int, parts: int) -> int:
    """The length of a partial-sum axis: `parts` for whole shapes, and 1 for a rank's."""
    return size * parts // whole_size


class JoinParts(nn.Cell):
    """Sums away the leading axes `g` and `p`."""

    def __init__(self, axes: str) -> None:
        super().__init__()
        self.leading = tuple(range(len(axes) - len(axes.lstrip("gp"))))
        self.sum = over(ops.ReduceSum(), axes)

    def construct(self, parts: Tensor) -> Tensor:
        count = len(self.leading)
        if parts.shape[:count] == (1,) * count:
            return parts.reshape(parts.shape[count:])
        return self.sum(parts, self.leading)
