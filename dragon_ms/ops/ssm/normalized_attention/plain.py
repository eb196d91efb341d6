from typing import ClassVar

import mindspore as ms
from mindspore import Tensor, ops

from dragon_ms.ops.core.axes import over
from dragon_ms.ops.core.implementation import Implementation
from dragon_ms.ops.core.linear_scan import FORGET, TokenScan
from dragon_ms.ops.core.sequence import ToFloat32, TokenFlags
from dragon_ms.ops.ssm.decayed_attention.plain import PlainDecayedAttention
from dragon_ms.ops.ssm.normalized_attention import EPSILON, NormalizedAttentionSpec


class PlainNormalizedAttention(Implementation):
    implements = NormalizedAttentionSpec
    core: ClassVar[type[Implementation]] = PlainDecayedAttention

    def __init__(self, spec: NormalizedAttentionSpec) -> None:
        super().__init__(spec)
        self.attend, self.flags, self.accumulate = (
            self.core(spec.core),
            TokenFlags(),
            TokenScan("hbn", after_token=False),
        )
        self.age, self.scale = over(ops.Mul(), "h__n", "_b__"), over(ops.Mul(), "_b__", "")
        self.forget, self.mask = over(ops.Sub(), "hb_n", "_b__"), over(ops.Mul(), "hb_n", "_b__")
        self.pad_mass, self.per_mass = over(ops.Add(), "hb_n", ""), over(ops.RealDiv(), "hb_n", "hb_n")
        self.sum = over(ops.ReduceSum(keep_dims=True), "hb_n")
        self.pad_total, self.per_total = over(ops.Add(), "hb__", ""), over(ops.RealDiv(), "hb__", "hb__")
        self.heads_first, self.rows_first = over(ops.Transpose(), "bhn"), over(ops.Transpose(), "hbn")
        self.outer, self.widen = over(ops.Mul(), "_hn_", "b___"), ToFloat32()

    def empty_state(self, heads: int, rows: int, neurons: int, width: int) -> tuple[Tensor, Tensor]:
        """Outer products, because a constant of the full shape would be built whole on every rank."""
        lanes = ops.zeros((1, heads, neurons, 1), ms.float32)
        nu = self.outer(lanes, ops.zeros((rows, 1, 1, 1), ms.float32)).reshape(rows, heads, neurons)
        return self.outer(lanes, ops.zeros((rows, 1, 1, width), ms.float32)), nu

    def construct(
        self,
        x: Tensor,
        u: Tensor,
        log_decay: Tensor,
        resets: Tensor,
        lengths: Tensor,
        rho: Tensor | None,
        nu: Tensor | None,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        x = self.widen(x)
        heads, rows, length, neurons = x.shape
        carried = rho is not None
        if not carried:
            rho, nu = self.empty_state(heads, rows, neurons, u.shape[2])
        real, starts = self.flags(resets, lengths)
        real, starts = real.reshape(1, rows, length, 1), starts.reshape(1, rows, length, 1)
        log_decay = log_decay.reshape(heads, 1, 1, neurons)
        g = self.forget(self.age(log_decay, real), self.scale(starts, FORGET))
        mass, nu = self.accumulate(g, self.mask(x, real), self.heads_first(nu, (1, 0, 2)))
        q = self.per_mass(x, self.pad_mass(mass, EPSILON))
        read, rho = self.attend(q, x, u.reshape((1, *u.shape)), log_decay, resets, lengths, rho)
        a = self.per_total(read, self.pad_total(self.sum(x, 3), EPSILON))
        return (a, rho, self.rows_first(nu, (1, 0, 2))) if carried else (a, None, None)
