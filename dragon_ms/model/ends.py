"""The model's two ends: from token ids to vectors, and from vectors to logits or losses."""

from collections.abc import Mapping

from mindspore import Parameter, Tensor, nn, ops

from dragon_ms.config.model.architecture import Architecture
from dragon_ms.config.model.bdh import BDHSettings
from dragon_ms.model.norm import Norm
from dragon_ms.ops.backends import Backend
from dragon_ms.ops.common.cross_entropy import CrossEntropySpec
from dragon_ms.ops.core.axes import over
from dragon_ms.ops.core.product import Product


class Embedding(nn.Cell):
    def __init__(self, settings: BDHSettings, weights: Mapping[str, Parameter], backend: Backend) -> None:
        super().__init__()
        self.table = weights["embed"]
        self.look_up = over(ops.Gather(), "vd", "bt")
        self.norm = Norm(settings, weights, backend, "bsd")

    def construct(self, input_ids: Tensor) -> Tensor:
        return self.norm(self.look_up(self.table, input_ids, 0))


class Head(nn.Cell):
    def __init__(self, settings: Architecture, weights: Mapping[str, Parameter], backend: Backend) -> None:
        super().__init__()
        self.weight, dtype = weights["lm_head"], settings.compute_dtype
        self.product = Product("rd", "dv", dtype)
        self.cross_entropy = backend.build(CrossEntropySpec(vocabulary=self.weight.shape[1], compute_dtype=dtype))
        self.weigh, self.sum = over(ops.Mul(), "bt", "bt"), over(ops.ReduceSum(), "bt")

    def logits(self, z: Tensor) -> Tensor:
        return self.product(z.reshape(-1, z.shape[-1]), self.weight).reshape((*z.shape[:2], -1))

    def construct(self, z: Tensor, labels: Tensor, loss_weights: Tensor) -> Tensor:
        """The sum of each token's cross-entropy times its weight."""
        return self.sum(self.weigh(self.cross_entropy(z, self.weight, labels), loss_weights))
