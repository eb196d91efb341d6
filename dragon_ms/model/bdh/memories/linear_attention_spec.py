import math

import numpy as np
from numpy.typing import NDArray

from dragon_ms.config.model.bdh import BDHSettings
from dragon_ms.model.declarations import StateSpec, WeightSpec
from dragon_ms.ops.bdh.linear_attention import LinearAttentionSpec


def operator_spec(settings: BDHSettings) -> LinearAttentionSpec:
    heads, kind = settings.n_head, settings.rotary_embedding
    slopes = settings.alibi_slopes or [2 ** (-h / heads) if kind == "alibi" else 0.0 for h in range(heads)]
    return LinearAttentionSpec(
        heads=heads,
        width=settings.n_embd,
        neurons=settings.latent_per_head,
        rotation="none" if kind == "alibi" else kind,
        log_decay=tuple(-slope for slope in slopes),
        one_chunk=settings.sequence_kernel.executor == "dense_score_short_context",
        compute_dtype=settings.compute_dtype,
    )


def rope_frequencies(settings: BDHSettings) -> NDArray[np.float64]:
    """[N], in cycles a token. Under rope both neurons of a pair have the same."""
    index = np.arange(settings.latent_per_head)
    if settings.rotary_embedding == "rope":
        index -= index % 2
    return settings.rope_theta ** (-index / settings.latent_per_head) / math.tau


def retuned(frequencies: NDArray[np.float32], before: BDHSettings, after: BDHSettings) -> NDArray[np.float32]:
    """Stored frequencies under other settings. Each keeps its exponent, since a merged model's are in no one order."""
    if before.rotary_embedding != after.rotary_embedding or before.rope_theta == 1:
        return rope_frequencies(after).astype(np.float32)
    radians = frequencies.astype(np.float64) * math.tau
    return np.asarray(radians ** math.log(after.rope_theta, before.rope_theta) / math.tau, np.float32)


def weights(settings: BDHSettings) -> dict[str, WeightSpec]:
    if settings.rotary_embedding == "alibi":
        return {}
    shape = (settings.latent_per_head,)
    return {"rope_frequencies": WeightSpec(shape, "n", lambda _: rope_frequencies(settings), False, False)}


def state(settings: BDHSettings) -> tuple[StateSpec, ...]:
    spec = operator_spec(settings)
    return (StateSpec("rho", {"heads": spec.heads, "latent_per_head": spec.features, "dense_dim": spec.width}, "bhnd"),)


def flops_per_token(settings: BDHSettings, seq_length: int) -> int:
    """The cheaper of scoring the window's earlier tokens, and reading and writing the state."""
    spec = operator_spec(settings)
    return spec.heads * min(seq_length * (spec.features + spec.width), 4 * spec.features * spec.width)
