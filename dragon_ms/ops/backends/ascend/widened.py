"""Lets any reader of x follow the Triton form of encode, which gives x in the compute type."""

from typing import Any

import mindspore as ms
from mindspore import Tensor, ops

from dragon_ms.ops.core.axes import over
from dragon_ms.ops.core.implementation import Implementation


class Widened(Implementation):
    """A form, with its first argument cast to float32."""

    def __init__(self, form: Implementation) -> None:
        super().__init__(form.spec)
        self.form, self.widen = form, over(ops.Cast(), "hbtn")

    def construct(self, x: Tensor, *others: Any) -> Any:
        return self.form(self.widen(x, ms.float32), *others)
