from typing import Any

from mindspore import Tensor, ops

from dragon_ms.ops.backends.cpu.custom import NativeImplementation, Shape, native_gradient, native_operator
from dragon_ms.ops.backends.cpu.sparse import PACKED_AXES, PACKED_WIDTH, block_count
from dragon_ms.ops.bdh.pack import PackSpec


def _pack() -> Any:
    gradient = native_gradient("pack_gradient", 0)

    def bprop(dense: Tensor, out: Any, d_out: Any) -> tuple[Tensor]:
        return (gradient(dense, out[0], d_out[0], d_out[1]),)

    def shapes(dense: Shape) -> tuple[Shape, ...]:
        return ([dense[0], dense[1], block_count(dense[2]), dense[3], PACKED_WIDTH],) * 2

    return native_operator("pack", ("hb_n",), (PACKED_AXES, PACKED_AXES), shapes, bprop)


class NativePack(NativeImplementation):
    def __init__(self, spec: PackSpec) -> None:
        super().__init__(spec)
        self.pack = _pack()

    def construct(self, dense: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        x, port = self.pack(dense)
        return x, (ops.stop_gradient(x), port)
