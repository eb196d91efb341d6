from mindspore import Tensor, nn, ops

from dragon_ms.ops.core.axes import over
from dragon_ms.ops.core.implementation import Implementation
from dragon_ms.ops.ssm.gated_norm import GatedNormSpec

GROUPS = "bt__"


class GroupNormalize(nn.Cell):
    """Divides each group of channels of [B, T, I] by its root mean square, giving [B, T, groups, I / groups]."""

    def __init__(self, groups: int, eps: float) -> None:
        super().__init__()
        self.groups, self.eps = groups, eps
        self.square, self.mean = over(ops.Square(), GROUPS), over(ops.ReduceMean(keep_dims=True), GROUPS)
        self.add_eps, self.sqrt = over(ops.Add(), GROUPS, ""), over(ops.Sqrt(), GROUPS)
        self.divide = over(ops.RealDiv(), GROUPS, GROUPS)

    def construct(self, values: Tensor) -> Tensor:
        values = values.reshape((*values.shape[:2], self.groups, -1))
        return self.divide(values, self.sqrt(self.add_eps(self.mean(self.square(values), 3), self.eps)))


class PlainGatedNorm(Implementation):
    implements = GatedNormSpec

    def __init__(self, spec: GatedNormSpec) -> None:
        super().__init__(spec)
        self.norm, self.normalize = spec.norm, GroupNormalize(spec.groups, spec.eps)
        self.sigmoid, self.multiply = over(ops.Sigmoid(), "bt_"), over(ops.Mul(), "bt_", "bt_")
        self.scale = over(ops.Mul(), "bt_", "_")

    def construct(self, o: Tensor, z: Tensor, weight: Tensor) -> Tensor:
        if self.norm == "before":
            o = self.scale(self.normalize(o).reshape(z.shape), weight)
        o = self.multiply(o, self.multiply(z, self.sigmoid(z)))
        if self.norm == "after":
            o = self.scale(self.normalize(o).reshape(z.shape), weight)
        return o
