from typing import Any

import mindspore as ms
from mindspore import Tensor, ops

from dragon_ms.ops.backends.cpu.backend import NativeImplementation, native_gradient, native_operator
from dragon_ms.ops.ssm.gated_norm import GatedNormSpec

NORM_CODES = {"none": 0, "before": 1, "after": 2}


def _bprop() -> Any:
    gradient = native_gradient("gated_norm_gradient", 0, 1, 2)

    def bprop(o: Tensor, z: Tensor, weight: Tensor, options: Tensor, out: Tensor, d_out: Tensor) -> Any:
        return (*gradient(o, z, weight, options, d_out), ops.zeros_like(options))

    return bprop


class NativeGatedNorm(NativeImplementation):
    implements = GatedNormSpec

    def __init__(self, spec: GatedNormSpec) -> None:
        super().__init__(spec)
        self.options = Tensor([NORM_CODES[spec.norm], spec.groups, spec.eps], ms.float32)
        self.gate = native_operator(
            "gated_norm", ("bt_", "bt_", "_", "_"), ("bt_",), lambda *shapes: shapes[0], _bprop()
        )

    def construct(self, o: Tensor, z: Tensor, weight: Tensor) -> Tensor:
        return self.gate(o, z, weight, self.options)
