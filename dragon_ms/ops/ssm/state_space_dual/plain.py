from typing import ClassVar

from mindspore import Tensor, ops

from dragon_ms.ops.core.axes import over
from dragon_ms.ops.core.implementation import Implementation
from dragon_ms.ops.core.sequence import TokenFlags
from dragon_ms.ops.ssm.decayed_attention.plain import PlainDecayedAttention
from dragon_ms.ops.ssm.state_space_dual import StateSpaceDualSpec

HEADS, GROUPS = "_b__", "__b__"  # [J, B, T, width] and [G, J / G, B, T, width]


class PlainStateSpaceDual(Implementation):
    implements = StateSpaceDualSpec
    core: ClassVar[type[Implementation]] = PlainDecayedAttention

    def __init__(self, spec: StateSpaceDualSpec) -> None:
        super().__init__(spec)
        self.attend, self.flags, self.groups = self.core(spec.core), TokenFlags(), spec.groups
        self.transpose, self.rows_first = over(ops.Transpose(), "b___"), over(ops.Transpose(), HEADS)
        self.multiply, self.exp = over(ops.Mul(), GROUPS, GROUPS), over(ops.Exp(), GROUPS)
        self.sum, self.add_skip = over(ops.ReduceSum(keep_dims=True), GROUPS), over(ops.Add(), GROUPS, "_____")
        self.weigh, self.add = over(ops.Mul(), HEADS, HEADS), over(ops.Add(), HEADS, HEADS)

    def grouped(self, values: Tensor) -> Tensor:
        """[B, T, G or J, width or nothing] to [G, 1 or J / G, B, T, width or 1]."""
        rows, length, count = values.shape[:3]
        values = self.transpose(values.reshape(rows, length, count, -1), (2, 0, 1, 3))
        return values.reshape(self.groups, count // self.groups, rows, length, -1)

    def construct(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        log_decay: Tensor,
        write: Tensor,
        own: Tensor,
        skip: Tensor,
        resets: Tensor,
        lengths: Tensor,
        state: Tensor,
    ) -> tuple[Tensor, Tensor]:
        rows, length, heads, _ = v.shape
        by_head = (heads, rows, length, -1)
        q, k, v, log_decay = self.grouped(q), self.grouped(k), self.transpose(v, (2, 0, 1, 3)), self.grouped(log_decay)
        past, state = self.attend(
            self.multiply(q, self.exp(log_decay)).reshape(by_head),
            self.multiply(k, self.grouped(write)).reshape(by_head),
            v,
            log_decay.reshape(by_head),
            resets,
            lengths,
            self.transpose(state, (0, 1, 3, 2)),
        )
        direct = self.multiply(self.grouped(own), self.sum(self.multiply(q, k), 4))
        direct = self.add_skip(direct, skip.reshape(self.groups, -1, 1, 1, 1)).reshape(by_head)
        direct = self.weigh(direct, self.flags(resets, lengths)[0].reshape(1, rows, length, 1))
        return self.rows_first(self.add(past, self.weigh(v, direct)), (1, 2, 0, 3)), self.transpose(state, (0, 1, 3, 2))
