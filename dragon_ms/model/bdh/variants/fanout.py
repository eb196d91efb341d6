from mindspore import Tensor, nn, ops

from dragon_ms.ops.core.axes import over
from dragon_ms.ops.core.sequence import Span


class FirstNeurons(nn.Cell):
    """Latent fan-out: the first `count` of each head's neurons in a weight with these logical axes.

    Under neuron parallelism those lie on the first ranks only, so the cut is made on whole heads. All users of a
    Parameter must slice it alike, so it is made on a copy: a negated one, as MindSpore removes a product with 1.
    """

    def __init__(self, axes: str, count: int) -> None:
        super().__init__()
        self.axis, self.count = axes.index("n"), count
        self.negate, self.cut = over(ops.Neg(), axes), Span(axes.replace("n", "_"), self.axis)

    def construct(self, weight: Tensor) -> Tensor:
        if weight.shape[self.axis] == self.count:
            return weight
        return self.negate(self.cut(self.negate(weight), 0, self.count))
