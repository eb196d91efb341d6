from mindspore import Tensor, nn, ops

from dragon_ms.ops.common.norm import NormSpec
from dragon_ms.ops.core.axes import over
from dragon_ms.ops.core.implementation import Implementation


class Affine(nn.Cell):
    def __init__(self, axes: str) -> None:
        super().__init__()
        self.scale, self.shift = over(ops.Mul(), axes, "d"), over(ops.Add(), axes, "d")

    def construct(self, z: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
        return self.shift(self.scale(z, gamma), beta)


class PlainNorm(Implementation):
    """Not ops.LayerNorm: CANN's LayerNormGrad takes no epsilon, so on Ascend its gradient would be another norm's."""

    def __init__(self, spec: NormSpec) -> None:
        super().__init__(spec)
        self.centred, self.eps = spec.centred, spec.eps
        axes, reduced = spec.axes, spec.axes[:-1] + "_"
        self.centre = over(ops.Sub(), axes, reduced)
        self.square, self.mean = over(ops.Square(), axes), over(ops.ReduceMean(keep_dims=True), axes)
        self.add_eps, self.rsqrt = over(ops.Add(), reduced, ""), over(ops.Rsqrt(), reduced)
        self.scale, self.affine = over(ops.Mul(), axes, reduced), Affine(axes)

    def construct(self, z: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
        if self.centred:
            z = self.centre(z, self.mean(z, -1))
        inverse_rms = self.rsqrt(self.add_eps(self.mean(self.square(z), -1), self.eps))
        return self.affine(self.scale(z, inverse_rms), gamma, beta)
