from dragon_ms.ops.ssm.decayed_attention.triton import TritonDecayedAttention
from dragon_ms.ops.ssm.state_space_dual import StateSpaceDualSpec
from dragon_ms.ops.ssm.state_space_dual.plain import PlainStateSpaceDual


class TritonStateSpaceDual(PlainStateSpaceDual):
    """The plain form, around the Triton form of its core."""

    core_form = "triton"

    @classmethod
    def declines(cls, spec: StateSpaceDualSpec) -> str | None:
        return TritonDecayedAttention.declines(spec.core)
