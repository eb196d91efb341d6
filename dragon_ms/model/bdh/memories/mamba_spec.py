"""What the declarations of the three Mamba mixers share."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dragon_ms.config.model.bdh import BDHSettings
from dragon_ms.model.declarations import StateSpec, WeightSpec, filled


class Sizes(NamedTuple):
    width: int  # D
    inner: int  # I
    state: int  # S
    heads: int  # J
    groups: int  # G

    @classmethod
    def of(cls, settings: BDHSettings) -> "Sizes":
        mamba, inner = settings.mamba, settings.mamba.expand * settings.n_embd
        return cls(settings.n_embd, inner, mamba.d_state, inner // mamba.headdim, mamba.ngroups)

    @property
    def keys(self) -> int:
        """The width of b, and of c, over all groups."""
        return self.groups * self.state


def normal(rows: int, columns: int, std: float) -> WeightSpec:
    return WeightSpec((rows, columns), "__", lambda rng: rng.normal(0, std, (rows, columns)))


def constant(value: ArrayLike, *shape: int) -> WeightSpec:
    return filled(shape, "_" * len(shape), value)


def inverse_softplus(step: ArrayLike) -> NDArray[np.float64]:
    return np.add(step, np.log(-np.expm1(np.negative(step))))


def time_step_bias(settings: BDHSettings, floor: float) -> WeightSpec:
    """Gives each head a first time step that is log-uniform between `dt_min` and `dt_max`."""
    heads, low, high = Sizes.of(settings).heads, math.log(settings.mamba.dt_min), math.log(settings.mamba.dt_max)
    return WeightSpec(
        (heads,), "_", lambda rng: inverse_softplus(np.exp(rng.uniform(low, high, heads)).clip(floor)), decays=False
    )


def conv_weights(settings: BDHSettings, channels: int) -> dict[str, WeightSpec]:
    taps = settings.mamba.d_conv
    bias = {"conv_bias": constant(0, channels)} if settings.mamba.conv_bias else {}
    return {"conv_weight": normal(channels, taps, taps**-0.5), **bias}


def mixer_weights(sizes: Sizes, projected: int, inside: Mapping[str, WeightSpec]) -> dict[str, WeightSpec]:
    """A mixer's own weights between its two projections, under their full names."""
    weights = {
        "in_proj": normal(sizes.width, projected, sizes.width**-0.5),
        **inside,
        "out_proj": normal(sizes.inner, sizes.width, sizes.inner**-0.5),
    }
    return {f"mamba.{name}": spec for name, spec in weights.items()}


def state_tensor(name: str, **sizes: int) -> StateSpec:
    return StateSpec(name, sizes, "b" + "_" * len(sizes))


def head_state(settings: BDHSettings) -> StateSpec:
    sizes = Sizes.of(settings)
    return state_tensor("rho", mamba_heads=sizes.heads, mamba_head_dim=settings.mamba.headdim, mamba_state=sizes.state)


def mixer_flops(settings: BDHSettings, weights: Mapping[str, WeightSpec]) -> int:
    """The projections and the convolution, and one read and one write of rho."""
    sizes = Sizes.of(settings)
    return 2 * sum(math.prod(spec.shape) for spec in weights.values() if spec.decays) + 4 * sizes.inner * sizes.state
