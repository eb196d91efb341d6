"""decayed_attention(q, k, v, log_decay, resets, lengths, state) -> (o [H, B, T, V], state).

The core of RWKV8, Mamba-2 and Mamba-3. For each head, token by token:

    o = q rho,  then  rho = exp(log_decay) rho + outer(k, v)

q and k are [H, B, T, K], v is [H or 1, B, T, V], and `state` is rho, [B, H, K, V]. `log_decay` is never positive, and
is either [H, B, T, 1], by token, or [H, 1, 1, K], by key. rho is cleared before each token where `resets` [B, T] is 1.
Tokens past a row's entry in `lengths` [B] are padding: they output zero, and neither write, decay nor reset.

`normalized_attention` and `state_space_dual` stand on this operator. Their C++ kernels share `rows.h` instead.
"""

from dataclasses import dataclass, replace

import numpy as np

from dragon_ms.ops.core.reference import Array, sum_to, token_flags
from dragon_ms.ops.core.spec import OperatorSpec


@dataclass(frozen=True, kw_only=True)
class DecayedAttentionSpec(OperatorSpec):
    operator = "decayed_attention"

    heads: int
    key_width: int
    value_width: int
    by_key: bool  # RWKV8: decay by key, v shared, heads and keys sharded. Otherwise Mamba: only rows are sharded
    chunk_size: int = 64  # of the plain implementation, with decay by token

    def axes(self, by_key_axes: str) -> str:
        """An operand's logical axes, given as RWKV8 has them."""
        return by_key_axes if self.by_key else by_key_axes.replace("h", "_").replace("n", "_")

    def on_rank(self, head_parts: int, neuron_parts: int) -> "DecayedAttentionSpec":
        split = replace(self, heads=self.heads // head_parts, key_width=self.key_width // neuron_parts)
        return split if self.by_key else self

    def describe(self, carried: bool) -> list[str]:
        return [f"{self.heads} x {self.key_width} x {self.value_width}", "by key" if self.by_key else "by token"]

    def forward(
        self,
        q: Array,
        k: Array,
        v: Array,
        log_decay: Array,
        resets: Array,
        lengths: Array,
        state: Array,
    ) -> tuple[Array, Array]:
        """Returns the output [H, B, T, V] and the final state."""
        real, keep = token_flags(resets, lengths)
        *seen, final = _run(q, k, v, log_decay, real, keep, state)
        output = np.stack([np.einsum("hbk,hbkv->hbv", q[:, :, t], rho) for t, rho in enumerate(seen)], axis=2)
        return output * real[..., None], final.swapaxes(0, 1)

    def backward(
        self,
        q: Array,
        k: Array,
        v: Array,
        log_decay: Array,
        resets: Array,
        lengths: Array,
        state: Array,
        d_output: Array,
        d_final: Array,
    ) -> tuple[Array, Array, Array, Array, Array]:
        """Returns the gradients of q, k, v, log_decay and the initial state."""
        real, keep = token_flags(resets, lengths)
        seen = _run(q, k, v, log_decay, real, keep, state)
        decay = np.broadcast_to(np.exp(log_decay * real[..., None]), q.shape)
        d_output = d_output * real[..., None]
        d_q, d_k, d_decay, d_v = np.zeros(q.shape), np.zeros(q.shape), np.zeros(q.shape), np.zeros(d_output.shape)
        d_rho = d_final.swapaxes(0, 1)
        for t in reversed(range(q.shape[2])):
            d_written = d_rho * real[:, t, None, None]
            d_k[:, :, t] = (d_written * v[:, :, t, None, :]).sum(-1)
            d_v[:, :, t] = (d_written * k[:, :, t, :, None]).sum(-2)
            d_decay[:, :, t] = (d_written * seen[t]).sum(-1)
            d_q[:, :, t] = (seen[t] * d_output[:, :, t, None, :]).sum(-1)
            d_rho = decay[:, :, t, :, None] * d_rho + q[:, :, t, :, None] * d_output[:, :, t, None, :]
            d_rho = d_rho * keep[:, t, None, None]
        return d_q, d_k, sum_to(d_v, v.shape), sum_to(d_decay * decay, log_decay.shape), d_rho.swapaxes(0, 1)


def _run(q: Array, k: Array, v: Array, log_decay: Array, real: Array, keep: Array, state: Array) -> list[Array]:
    """The state [H, B, K, V] that each token reads, followed by the final one."""
    decay = np.broadcast_to(np.exp(log_decay * real[..., None]), q.shape)
    states = [state.swapaxes(0, 1)]
    for t in range(q.shape[2]):
        states[t] = states[t] * keep[:, t, None, None]
        written = real[:, t, None, None] * k[:, :, t, :, None] * v[:, :, t, None, :]
        states.append(decay[:, :, t, :, None] * states[t] + written)
    return states
