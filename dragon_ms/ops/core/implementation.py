"""What all forms of an operator have in common."""

from typing import Any, ClassVar

from mindspore import Tensor, nn, ops


class Implementation(nn.Cell):
    """One way to run an operator. All forms of an operator take the same spec and the same arguments."""

    takes_narrow_x: ClassVar[bool] = False  # whether it reads x in the compute type, as the Triton encode gives it

    def __init__(self, spec: Any) -> None:
        super().__init__()
        self.spec = spec
        # How many ways the heads and the neurons are split. A fused sum over them gives that many partial sums.
        self.head_parts = 1
        self.neuron_parts = 1

    @classmethod
    def declines(cls, spec: Any) -> str | None:
        """Why this form cannot run `spec`, or None if it can."""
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
