from typing import Any

import mindspore as ms
from mindspore import Tensor

from dragon_ms.ops.backends.ascend.backend import Kernels, Shape, TritonImplementation, fused, like
from dragon_ms.ops.bdh.encode import EncodeSpec
from dragon_ms.ops.core.sequence import ToFloat32


class TritonEncode(TritonImplementation):
    """x is dense, in the compute type. Its two copies are one tensor, whose gradients a kernel adds."""

    implements = EncodeSpec

    def __init__(self, spec: EncodeSpec) -> None:
        super().__init__(spec)
        self.forward_kernels, self.backward_kernels = Kernels(spec, "forward", "cc"), Kernels(spec, "backward", "ccccc")
        self.encode = fused(self.launch, self.gradient, self.shapes, self.types, ("btd", "hdn"), ("hbtn", "hbtn"))
        self.widen = ToFloat32()

    def shapes(self, u: Shape, encoder: Shape) -> tuple[Shape, ...]:
        return ([encoder[0], u[0], u[1], encoder[2]],) * 2

    def types(self, *_: Any) -> tuple[Any, ...]:
        return (getattr(ms, self.spec.compute_dtype),) * 2

    def launch(self, u: Tensor, encoder: Tensor) -> tuple[Tensor, Tensor]:
        (x,) = self.forward_kernels(u, encoder)
        return x, x

    def gradient(self, u: Tensor, encoder: Tensor, out: Any, d_out: Any) -> Any:
        return like(self.backward_kernels(u, encoder, out[0], d_out[0], d_out[1]), (u, encoder))

    def construct(self, u: Tensor, encoder: Tensor) -> tuple[Tensor, Tensor]:
        if self.declines_call(u.shape[0], u.shape[1], True):
            return self.plain(u, encoder)
        return self.encode(u, encoder)

    def dense(self, x: Tensor, u: Tensor) -> Tensor:
        return self.widen(x)
