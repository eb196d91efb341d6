"""The graph that training compiles."""

from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter, ParameterTuple, Tensor, nn, ops

from dragon_ms.train.optim.optimizer import GRAD_SCALE, NO_UPDATE, Optimizer


class GradientSums(nn.Cell):
    """Adds up the gradients of a step's pieces. The piece whose scalars ask for an update empties the buffers."""

    def __init__(self, weights: ParameterTuple) -> None:
        super().__init__(auto_prefix=False)
        self.sums = weights.clone("grad_sum", init="zeros")
        self.scale_slot = Tensor(np.eye(8, dtype=np.float32)[GRAD_SCALE])
        self.keep = ops.MulNoNan()  # a factor of 0 also clears what an overflow left behind

    def construct(self, grads: tuple[Tensor, ...], scalars: Tensor) -> tuple[Tensor, ...]:
        continues = 1 - ops.sign((scalars * self.scale_slot).sum(keepdims=True))
        totals: tuple[Tensor, ...] = ()
        for i in range(len(grads)):
            total = self.sums[i] + grads[i]
            totals += (ops.depend(total, ops.assign(self.sums[i], self.keep(total, continues))),)
        return totals


class StepGraph(nn.Cell):
    """Forward and backward over one piece of a batch, then the optimizer: the loss's outputs and the gradient's norm.

    A step of several pieces runs this graph for each, and only the last one's `scalars` ask for an update. They are
    a Parameter because MindSpore takes every input of a partitioned graph for a column of the batch.
    """

    def __init__(self, loss: nn.Cell, optimizer: Optimizer, accumulates: bool, has_aux: bool = True) -> None:
        super().__init__(auto_prefix=False)
        self.loss, self.optimizer = loss, optimizer
        self.loss_and_grads = ms.value_and_grad(loss, None, optimizer.weights, has_aux=has_aux)
        self.accumulates = accumulates
        if accumulates:
            self.grad_sums = GradientSums(optimizer.weights)
        self.scalars = Parameter(Tensor(NO_UPDATE), "adam_scalars", requires_grad=False)

    def gradients(self, *inputs: Tensor) -> tuple[Any, tuple[Tensor, ...]]:
        outputs, grads = self.loss_and_grads(*inputs)
        return outputs, self.grad_sums(grads, self.scalars) if self.accumulates else grads

    def construct(self, *inputs: Tensor) -> tuple[Any, Tensor]:
        outputs, grads = self.gradients(*inputs)
        return outputs, self.optimizer(grads, self.scalars)
