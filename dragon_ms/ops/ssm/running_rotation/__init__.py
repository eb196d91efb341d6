"""running_rotation(q, k, advance, resets, lengths, angle) -> (q, k, angle).

Mamba-3's rotary embedding, whose angles are driven by the data. For each head, token by token:

    angle = (angle + advance) mod 2 pi,  then pair i, that is (2i, 2i + 1), of q and of k is rotated by angle_i

q and k are [B, T, J, S], `advance` is [B, T, J, A] and `angle` is [B, J, A], with 2A <= S; later coordinates stay. The
angle is cleared before each token where `resets` [B, T] is 1, and stands still past a row's entry in `lengths` [B].
"""

from dataclasses import dataclass

from dragon_ms.ops.core.spec import OperatorSpec


@dataclass(frozen=True, kw_only=True)
class RunningRotationSpec(OperatorSpec):
    operator = "running_rotation"
    optional = True

    state_size: int
    angles: int
