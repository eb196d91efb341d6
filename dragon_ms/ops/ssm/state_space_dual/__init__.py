"""state_space_dual(q, k, v, log_decay, write, own, skip, resets, lengths, state) -> (o [B, T, J, P], state).

The scan of Mamba-2 and Mamba-3. For each of J heads, token by token:

    rho = exp(log_decay) rho,  o = rho q + (own (q . k) + skip) v,  then  rho = rho + write outer(v, k)

Mamba-2 has own = write; Mamba-3's trapezoid rule makes them differ. q and k are [B, T, G, S], and head j uses group
j G // J. v is [B, T, J, P]. `log_decay`, which is never positive, `write` and `own` are [B, T, J], and `skip` is [J].
`state` is rho, [B, J, P, S]. `resets` and `lengths` act as in `decayed_attention`.
"""

from dataclasses import dataclass

import numpy as np

from dragon_ms.ops.core.reference import Array, token_flags
from dragon_ms.ops.core.spec import OperatorSpec
from dragon_ms.ops.ssm.decayed_attention import DecayedAttentionSpec


@dataclass(frozen=True, kw_only=True)
class StateSpaceDualSpec(OperatorSpec):
    operator = "state_space_dual"

    heads: int
    groups: int
    head_width: int
    state_size: int
    chunk_size: int = 64

    @property
    def core(self) -> DecayedAttentionSpec:
        return DecayedAttentionSpec(
            heads=self.heads,
            key_width=self.state_size,
            value_width=self.head_width,
            by_key=False,
            chunk_size=self.chunk_size,
            compute_dtype=self.compute_dtype,
        )

    def forward(
        self,
        q: Array,
        k: Array,
        v: Array,
        log_decay: Array,
        write: Array,
        own: Array,
        skip: Array,
        resets: Array,
        lengths: Array,
        state: Array,
    ) -> tuple[Array, Array]:
        """Returns the output [B, T, J, P] and the final state."""
        q, k, v, log_decay, write, own = _heads_first(self.heads, q, k, v, log_decay, write, own)
        real = token_flags(resets, lengths)[0][..., None]
        past, final = self.core.forward(
            q * np.exp(log_decay), k * write, v, log_decay, resets, lengths, state.swapaxes(2, 3)
        )
        direct = own * (q * k).sum(-1, keepdims=True) + skip[:, None, None, None]
        return (past + real * direct * v).transpose(1, 2, 0, 3), final.swapaxes(2, 3)

    def backward(
        self,
        q: Array,
        k: Array,
        v: Array,
        log_decay: Array,
        write: Array,
        own: Array,
        skip: Array,
        resets: Array,
        lengths: Array,
        state: Array,
        d_output: Array,
        d_final: Array,
    ) -> tuple[Array, ...]:
        """Returns the gradients of q, k, v, log_decay, write, own, skip and the initial state."""
        inputs = q, k, v, log_decay, write, own
        q, k, v, log_decay, write, own, d_output = _heads_first(self.heads, *inputs, d_output)
        d_output = d_output * token_flags(resets, lengths)[0][..., None]
        decay, score = np.exp(log_decay), (q * k).sum(-1, keepdims=True)
        d_read, d_key, d_v, d_log_decay, d_state = self.core.backward(
            q * decay,
            k * write,
            v,
            log_decay,
            resets,
            lengths,
            state.swapaxes(2, 3),
            d_output,
            d_final.swapaxes(2, 3),
        )
        d_direct = (d_output * v).sum(-1, keepdims=True)
        gradients = (
            d_read * decay + d_direct * own * k,
            d_key * write + d_direct * own * q,
            d_v + (own * score + skip[:, None, None, None]) * d_output,
            d_log_decay + (d_read * q * decay).sum(-1, keepdims=True),
            (d_key * k).sum(-1, keepdims=True),
            d_direct * score,
        )
        return *map(_tokens_first, gradients, inputs), d_direct.sum((1, 2, 3)), d_state.swapaxes(2, 3)


def _heads_first(heads: int, *arrays: Array) -> list[Array]:
    """[B, T, groups or heads, width or nothing] to [J, B, T, width or 1]."""
    wide = [a.reshape(*a.shape[:3], -1) for a in arrays]
    return [np.repeat(a, heads // a.shape[2], axis=2).transpose(2, 0, 1, 3) for a in wide]


def _tokens_first(array: Array, like: Array) -> Array:
    """The gradient of `_heads_first`."""
    shape = np.shape(like)
    grouped = array.reshape(shape[2], -1, *array.shape[1:]).sum(1)
    return grouped.transpose(1, 2, 0, 3).reshape(shape)
