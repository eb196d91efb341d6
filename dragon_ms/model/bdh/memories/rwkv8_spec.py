import numpy as np
from numpy.typing import NDArray

from dragon_ms.config.model.bdh import BDHSettings
from dragon_ms.model.declarations import StateSpec, WeightSpec


def first_decay_logits(heads: int, neurons: int) -> NDArray[np.float64]:
    """[H, N]. The decay falls from 0.995 along each head's neurons, and a little from head to head."""
    decay = 0.995 - np.linspace(0, 0.22, neurons) - np.linspace(0, 0.03, heads)[:, None]
    return np.log(decay / (1 - decay))


def weights(settings: BDHSettings) -> dict[str, WeightSpec]:
    shape = (settings.n_head, settings.latent_per_head)
    return {"rwkv_time_decay": WeightSpec(shape, "hn", lambda _: first_decay_logits(*shape), decays=False)}


def state(settings: BDHSettings) -> tuple[StateSpec, ...]:
    neurons = {"heads": settings.n_head, "latent_per_head": settings.latent_per_head}
    return StateSpec("rho", neurons | {"dense_dim": settings.n_embd}, "bhn_"), StateSpec("rho_norm", neurons, "bhn")


def flops_per_token(settings: BDHSettings, seq_length: int) -> int:
    """One read and one write of rho."""
    return 4 * settings.latent_total * settings.n_embd
