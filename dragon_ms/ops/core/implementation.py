"""What all implementations of an operator have in common."""

from typing import Any, ClassVar

from mindspore import Tensor, nn, ops

from dragon_ms.ops.core.axes import over
from dragon_ms.ops.core.spec import OperatorSpec


class Implementation(nn.Cell):
    """One way to run an operator. All of an operator's take the same spec and the same arguments."""

    implements: ClassVar[type[OperatorSpec]]

    def __init__(self, spec: Any) -> None:
        super().__init__()
        self.spec = spec
        # How many ways the heads and the neurons are split. A fused sum over them gives that many partial sums.
        self.head_parts = 1
        self.neuron_parts = 1
        self.fallbacks: set[str] = set()  # why it handed calls to the plain implementation, if it did

    @classmethod
    def declines(cls, spec: Any) -> str | None:
        """Why it cannot run `spec`, or None if it can."""
        return None


class OutputsAndGradients(nn.Cell):
    def __init__(self, cell: nn.Cell) -> None:
        super().__init__()
        self.cell, self.gradient = cell, ops.GradOperation(get_all=True, sens_param=True)

    def construct(self, d_outputs: Any, *arguments: Tensor) -> tuple[Any, Any]:
        return self.cell(*arguments), self.gradient(self.cell)(*arguments, d_outputs)


def no_gradients(*tensors: Tensor) -> tuple[Tensor, ...]:
    """What a bprop returns for inputs that have none."""
    return tuple([ops.zeros_like(tensor) for tensor in tensors])


def parts_held(size: int, whole_size: int, parts: int) -> int:
    """The length of a partial-sum axis: `parts` for whole shapes, and 1 for a rank's."""
    return size * parts // whole_size


class JoinParts(nn.Cell):
    """Sums away the leading axes `g` and `p`, on which a fused sum over split heads or neurons gives each rank's part.

    This ReduceSum is what makes the partitioner insert the AllReduce. Declaring the fused operator's output replicated
    instead would compile, run, and be wrong.
    """

    def __init__(self, axes: str) -> None:
        super().__init__()
        self.leading = tuple(range(len(axes) - len(axes.lstrip("gp"))))
        self.sum = over(ops.ReduceSum(), axes)

    def construct(self, parts: Tensor) -> Tensor:
        count = len(self.leading)
        if parts.shape[:count] == (1,) * count:
            return parts.reshape(parts.shape[count:])
        return self.sum(parts, self.leading)
