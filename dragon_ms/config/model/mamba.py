"""`model_config.mamba`: the sizes and initial values of the three Mamba mixers."""

from typing import Annotated

from pydantic import AfterValidator, model_validator

from dragon_ms.config import dialects
from dragon_ms.config.loader.section import BadKey, Count, Natural, Positive, Section

Rate = Annotated[Positive, AfterValidator(lambda value: max(value, 1e-6))]


class MambaSettings(Section, dialect=dialects.MAMBA):
    """Settings of the Mamba memories."""

    d_state: Count = 16
    """State size of each channel."""
    expand: Count = 2
    """The mixer's inner width, as a multiple of `n_embd`."""
    d_conv: Count = 4
    """Length of the causal convolution (Mamba-1 and 2)."""
    conv_bias: bool = True
    """Whether the convolution has a bias (Mamba-1 and 2)."""
    dt_rank: Annotated[Natural, AfterValidator(lambda rank: max(rank, 1))] | None = None
    """Rank of the time-step projection (Mamba-1). Unset: `n_embd` / 16, rounded up."""
    dt_scale: Positive = 1.0
    """Scale of the time-step projection's first weights (Mamba-1)."""
    dt_min: Rate = 0.001
    """Smallest first time step."""
    dt_max: Rate = 0.1
    """Largest first time step."""
    headdim: Count = 128
    """Channels in a head (Mamba-2 and 3). It divides the inner width."""
    ngroups: Count = 1
    """Groups of heads that share B and C (Mamba-2 and 3). It divides the number of heads."""
    norm_eps: Annotated[Positive, AfterValidator(lambda eps: max(eps, 1e-8))] = 1e-5
    """Epsilon of the mixer's own norms (Mamba-2 and 3)."""
    norm_before_gate: bool = True
    """False gates first and then normalises each group, as the published Mamba-2 does."""
    a_init_min: Rate = 1.0
    """Smallest first decay rate (Mamba-2)."""
    a_init_max: Rate = 16.0
    """Largest first decay rate (Mamba-2)."""
    rope_fraction: float = 0.5
    """Share of the state that is rotated (Mamba-3): 0.5 or 1."""
    dt_init_floor: Rate = 1e-4
    """Floor on the first time steps (Mamba-3)."""
    a_floor: Rate = 1e-4
    """Floor on the decay rate (Mamba-3)."""
    chunk_size: Count = 64
    """Tokens in a chunk of the plain implementation (Mamba-2 and 3). It changes no result."""

    @property
    def rope_angles(self) -> int:
        """The pairs of the state that Mamba-3 rotates."""
        return int(self.d_state * self.rope_fraction) // 2

    @model_validator(mode="after")
    def _check_ranges(self) -> "MambaSettings":
        if self.dt_min > self.dt_max:
            raise BadKey("dt_min", f"is {self.dt_min}, above dt_max ({self.dt_max})")
        if self.a_init_min > self.a_init_max:
            raise BadKey("a_init_min", f"is {self.a_init_min}, above a_init_max ({self.a_init_max})")
        if self.rope_fraction not in (0.5, 1.0):
            raise BadKey("rope_fraction", f"must be 0.5 or 1, but is {self.rope_fraction}")
        return self
