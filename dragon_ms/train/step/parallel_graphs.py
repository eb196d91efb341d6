"""What the step's graph needs on several ranks."""

from collections.abc import Collection
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter, ParameterTuple, Tensor, nn, ops

from dragon_ms.parallel.model import CarryingLoss
from dragon_ms.train.optim.optimizer import NO_UPDATE, Optimizer
from dragon_ms.train.step.graph import StepGraph


class SumOverRanks(nn.Cell):
    """All-reduces the chosen gradients, in the same order on every rank."""

    def __init__(self, group: str, chosen: tuple[bool, ...]) -> None:
        super().__init__(auto_prefix=False)
        self.reduce, self.chosen = ops.AllReduce(group=group), chosen

    def construct(self, grads: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        sums: tuple[Tensor, ...] = ()
        previous = grads
        for i in range(len(grads)):
            if self.chosen[i]:
                previous = self.reduce(ops.depend(grads[i], previous))
                sums += (previous,)
            else:
                sums += (grads[i],)
        return sums


class ReplicaGradients(StepGraph):
    """A step's graph without its update, so that replicas exchange gradients once a step and not once a piece."""

    def construct(self, *inputs: Tensor) -> tuple[Any, Any]:
        return self.gradients(*inputs)


class ReplicaUpdate(nn.Cell):
    """The update of whole replicas from their summed gradients."""

    def __init__(self, graph: StepGraph, group: str) -> None:
        super().__init__(auto_prefix=False)
        self.optimizer, self.scalars = graph.optimizer, graph.scalars
        self.sum = SumOverRanks(group, (True,) * len(graph.optimizer.weights))

    def construct(self, *grads: Tensor) -> Tensor:
        return self.optimizer(self.sum(grads), self.scalars)


class SlicedNorm(nn.Cell):
    """The norm of gradients that lie in slices on many ranks.

    `shares` holds 1 / (the ranks with the same slice) for each, which is known only once the graph is partitioned.
    """

    def __init__(self, count: int, group: str) -> None:
        super().__init__(auto_prefix=False)
        self.shares = Parameter(Tensor(np.ones(count, np.float32)), "norm_shares", requires_grad=False)
        self.reduce = ops.AllReduce(group=group)

    def construct(self, grads: tuple[Tensor, ...]) -> Tensor:
        # No Reshape here: the partitioner would take it for the optimizer's, and give it the slice's shape.
        squares = ops.stack([ops.square(grad).sum() for grad in grads])
        return ops.sqrt(self.reduce((squares * self.shares).sum(keepdims=True)))


class SlicedGraph(StepGraph):
    """A step's graph for the partitioner: the loss, this rank's slices of the next state, and the norm."""

    def __init__(self, loss: CarryingLoss, optimizer: Optimizer, accumulates: bool) -> None:
        super().__init__(loss, optimizer, accumulates, has_aux=False)

    def construct(self, *inputs: Tensor) -> tuple[Any, Tensor]:
        loss, grads = self.gradients(*inputs)
        state = tuple([ops.depend(stored, grads) + 0 for stored in self.loss.next_state])  # copies
        return (loss, state), self.optimizer(grads, self.scalars)


class Clear(nn.Cell):
    """Sets a buffer to zero. The compiler would turn `zeros_like` into a constant as large as the buffer."""

    def __init__(self) -> None:
        super().__init__(auto_prefix=False)
        self.multiply, self.zero = ops.MulNoNan(), Tensor([0], ms.float32)

    def construct(self, buffer: Tensor) -> Tensor:
        return ops.assign(buffer, self.multiply(buffer, self.zero))


class PipelineGraph(nn.Cell):
    """One stage's part in a step: all micro-batches, the sum of the shared weights' gradients over the stages, and
    the update. The loss is the micro-batches' sum on the last stage, and meaningless on the others."""

    def __init__(
        self,
        pipeline: nn.Cell,
        optimizer: Optimizer,
        shared: Collection[str],
        stages_group: str,
        sharded_optimizer: bool,
    ) -> None:
        super().__init__(auto_prefix=False)
        self.pipeline, self.optimizer, self.sharded_optimizer = pipeline, optimizer, sharded_optimizer
        # MindSpore adds up the micro-batches' gradients in buffers of this name, and wants them for all stages.
        self.all_weights = ParameterTuple(pipeline.trainable_params())
        self.accu_grads = self.all_weights.clone("accu_grads", init="zeros")
        self.loss_and_grads, self.clear = ms.value_and_grad(pipeline, None, optimizer.weights), Clear()
        names = [weight.name for weight in self.all_weights]
        self.own = tuple(names.index(weight.name) for weight in optimizer.weights)
        self.sum_stages = SumOverRanks(stages_group, tuple(name in shared for name in optimizer.names))
        self.scalars = Parameter(Tensor(NO_UPDATE), "adam_scalars", requires_grad=False)

    def construct(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        loss, grads = self.loss_and_grads(*inputs)
        grads = ops.depend(grads, self.accu_grads)
        sums = tuple([ops.depend(self.accu_grads[i], grads) for i in self.own])
        # With a sharded optimizer the buffers are whole, and the gradients are their reduced slices.
        norm = self.optimizer(self.sum_stages(grads if self.sharded_optimizer else sums), self.scalars)
        for total in sums:
            norm = ops.depend(norm, self.clear(ops.depend(total, norm)))
        return loss, norm


class SlicedScore(nn.Cell):
    """The loss without gradients or dropout."""

    def __init__(self, loss: CarryingLoss) -> None:
        super().__init__(auto_prefix=False)
        self.loss = loss

    def construct(self, *inputs: Tensor) -> Tensor:
        return self.loss(*inputs[:5], None, *inputs[5:])


class PipelineScore(nn.Cell):
    """The same through a pipeline. MindSpore's schedulers crash on a graph without a `backward` pass, so under them
    the gradients are computed and thrown away."""

    def __init__(self, pipeline: nn.Cell, training: PipelineGraph, backward: bool) -> None:
        super().__init__(auto_prefix=False)
        self.pipeline, self.backward, self.own = pipeline, backward, training.own
        if backward:
            self.accu_grads, self.clear = training.accu_grads, Clear()
            self.loss_and_grads = ms.value_and_grad(pipeline, None, training.optimizer.weights)

    def construct(self, *inputs: Tensor) -> Tensor:
        if not self.backward:
            return self.pipeline(*inputs)
        loss, grads = self.loss_and_grads(*inputs)
        grads = ops.depend(grads, self.accu_grads)
        for i in self.own:
            total = ops.depend(self.accu_grads[i], grads)
            loss = ops.depend(loss, self.clear(total))
        return loss
