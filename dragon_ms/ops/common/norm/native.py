from typing import Any

import mindspore as ms
from mindspore import Tensor, ops

from dragon_ms.ops.backends.cpu.custom import NativeImplementation, native_gradient, native_operator
from dragon_ms.ops.common.norm import NormSpec


def _bprop() -> Any:
    gradient = native_gradient("norm_gradient", 0, 1, 2)

    def bprop(z: Tensor, gamma: Tensor, beta: Tensor, settings: Tensor, out: Tensor, d_out: Tensor) -> Any:
        return (*gradient(z, gamma, beta, settings, d_out), ops.zeros_like(settings))

    return bprop


class NativeNorm(NativeImplementation):
    def __init__(self, spec: NormSpec) -> None:
        super().__init__(spec)
        self.settings = Tensor([spec.eps, float(spec.centred)], ms.float32)
        self.normalise = native_operator("norm", (spec.axes, "d", "d", "_"), (spec.axes,), lambda z, *_: z, _bprop())

    def construct(self, z: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
        return self.normalise(z, gamma, beta, self.settings)
