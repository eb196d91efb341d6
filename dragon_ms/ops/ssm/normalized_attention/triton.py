from dragon_ms.ops.ssm.decayed_attention.triton import TritonDecayedAttention
from dragon_ms.ops.ssm.normalized_attention import NormalizedAttentionSpec
from dragon_ms.ops.ssm.normalized_attention.plain import PlainNormalizedAttention


class TritonNormalizedAttention(PlainNormalizedAttention):
    """The plain form, around the Triton form of its core."""

    core_form = "triton"

    @classmethod
    def declines(cls, spec: NormalizedAttentionSpec) -> str | None:
        return TritonDecayedAttention.declines(spec.core)
