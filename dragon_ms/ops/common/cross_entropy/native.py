from typing import Any

from mindspore import Tensor, ops

from dragon_ms.ops.backends.cpu.custom import NativeImplementation, native_gradient, native_operator
from dragon_ms.ops.common.cross_entropy import CrossEntropySpec


def _bprop() -> Any:
    gradient = native_gradient("cross_entropy_gradient", 0, 1)

    def bprop(z: Tensor, head: Tensor, labels: Tensor, out: Any, d_out: Any) -> Any:
        return (*gradient(z, head, labels, out[1], d_out[0]), ops.zeros_like(labels))

    return bprop


class NativeCrossEntropy(NativeImplementation):
    """Each rank takes its own tokens through the whole vocabulary."""

    def __init__(self, spec: CrossEntropySpec) -> None:
        super().__init__(spec)
        self.score = native_operator(
            "cross_entropy", ("btd", "d_", "bt"), ("bt", "bt"), lambda z, head, labels: (labels, labels), _bprop()
        )

    def construct(self, z: Tensor, head: Tensor, labels: Tensor) -> Tensor:
        return self.score(z, head, labels)[0]
