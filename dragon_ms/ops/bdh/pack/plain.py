from mindspore import Tensor

from dragon_ms.ops.core.form import Form


class PlainPack(Form):
    def construct(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return x, x
