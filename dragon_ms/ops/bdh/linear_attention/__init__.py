"""linear_attention(x, u, frequencies, positions, resets, lengths, state) -> (a [H, B, T, D], state).

For each head, token by token, with q the position-encoded x:

    a = q rho,  then  rho = decay (rho + outer(q, u))

x is [H, B, T, N] and u is [B, T, D]. `frequencies` [N] are in cycles a token, and `positions` [B, T] are absolute.
rho is cleared before each token where `resets` [B, T] is 1. Tokens past a row's entry in `lengths` [B] are padding:
they read, but neither write, decay nor reset. `state` is rho, [B, H, N, D], or [B, H, 2N, D] under pope, whose cosine
and sine rows alternate. A state of None starts empty and returns None. x is a ReLU's output, so a form may leave its
gradient zero wherever x is zero.
"""

from dataclasses import dataclass, replace
from typing import Literal

from dragon_ms.ops.core.spec import OperatorSpec

ROTATION_CODES = {"none": 0, "rope": 1, "pope": 2}  # for the C++ operators


@dataclass(frozen=True, kw_only=True)
class LinearAttentionSpec(OperatorSpec):
    operator = "linear_attention"

    heads: int
    width: int
    neurons: int  # of one head
    rotation: Literal["rope", "pope", "none"]
    log_decay: tuple[float, ...]  # of each head; at most 0
    one_chunk: bool = False  # score the whole call at once, whatever its length

    @property
    def core(self) -> "LinearAttentionSpec":
        """As it is computed. Its sums over neurons and tokens are not normalised, and outgrow float16's range."""
        return replace(self, compute_dtype="float32") if self.compute_dtype == "float16" else self

    @property
    def features(self) -> int:
        """The length of q."""
        return 2 * self.neurons if self.rotation == "pope" else self.neurons
