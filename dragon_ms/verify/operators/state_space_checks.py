"""Checks of the operators of RWKV8 and the Mamba mixers, at ragged sizes and with gentle and steep decays mixed."""

from typing import Any

import numpy as np
from mindspore import Tensor, nn, ops

from dragon_ms.ops.backends import Backend
from dragon_ms.ops.bdh.encode import EncodeSpec
from dragon_ms.ops.core.reference import Array
from dragon_ms.ops.core.spec import OperatorSpec
from dragon_ms.ops.ssm.normalized_attention import NormalizedAttentionSpec
from dragon_ms.verify.operators import state_space_samples as samples
from dragon_ms.verify.operators.check import Check


class BehindEncode(nn.Cell):
    """Hands an operator x in the form's own representation, through an encoder that only picks each head's columns."""

    def __init__(self, backend: Backend, spec: NormalizedAttentionSpec) -> None:
        super().__init__()
        total = spec.heads * spec.neurons
        self.encode = backend.build(EncodeSpec(heads=spec.heads, width=total, neurons=spec.neurons))
        self.picks = Tensor(np.eye(total, dtype=np.float32).reshape(total, spec.heads, -1).swapaxes(0, 1).copy())
        self.attend = backend.build(spec)

    def construct(self, x: Tensor, *rest: Tensor) -> Any:
        columns = ops.transpose(x, (1, 2, 0, 3)).reshape(x.shape[1], x.shape[2], -1)
        return self.attend(self.encode(columns, self.picks)[0], *rest)


class FiringCheck(Check):
    spec: NormalizedAttentionSpec

    def cell(self, backend: Backend) -> nn.Cell:
        return BehindEncode(backend, self.spec)

    def backward(self, *arguments_and_d_outputs: Array) -> Any:
        d_x, *others = super().backward(*arguments_and_d_outputs)
        return d_x * (arguments_and_d_outputs[0] > 0), *others


def check_of(name: str, spec: OperatorSpec, arguments: tuple[Array, ...]) -> Check:
    kind = FiringCheck if isinstance(spec, NormalizedAttentionSpec) else Check
    return kind(name, spec, arguments)


def checks() -> list[Check]:
    """The core has no check of its own: those of RWKV8 and of Mamba-2 and 3 run through it."""
    specs = {name: spec for name, spec in samples.SPECS.items() if spec.operator != "decayed_attention"}
    return [check_of(name, spec, samples.arguments(spec, samples.Draws(150, "mixed"))) for name, spec in specs.items()]
