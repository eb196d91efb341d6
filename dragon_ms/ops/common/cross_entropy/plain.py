"""Written out, so that the logits can stay split over the vocabulary."""

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops

from dragon_ms.ops.common.cross_entropy import CrossEntropySpec
from dragon_ms.ops.core.axes import over
from dragon_ms.ops.core.implementation import Implementation
from dragon_ms.ops.core.product import Product


class PlainCrossEntropy(Implementation):
    def __init__(self, spec: CrossEntropySpec) -> None:
        super().__init__(spec)
        self.ids = Tensor(np.arange(spec.vocabulary)[None], ms.int32)
        self.logits = Product("rd", "dv", spec.compute_dtype)
        self.largest, self.lower = over(ops.ReduceMax(keep_dims=True), "rv"), over(ops.Sub(), "rv", "r_")
        self.exp, self.sum, self.log = over(ops.Exp(), "rv"), over(ops.ReduceSum(), "rv"), over(ops.Log(), "r")
        self.is_label, self.to_float = over(ops.Equal(), "r_", "_v"), over(ops.Cast(), "rv")
        self.pick, self.subtract = over(ops.Mul(), "rv", "rv"), over(ops.Sub(), "r", "r")

    def construct(self, z: Tensor, head: Tensor, labels: Tensor) -> Tensor:
        logits = self.logits(z.reshape(-1, z.shape[-1]), head)
        logits = self.lower(logits, ops.stop_gradient(self.largest(logits, 1)))
        chosen = self.pick(logits, self.to_float(self.is_label(labels.reshape(-1, 1), self.ids), ms.float32))
        return self.subtract(self.log(self.sum(self.exp(logits), 1)), self.sum(chosen, 1)).reshape(labels.shape)
