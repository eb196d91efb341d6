"""The tiniest model with the same layers, memory and variants as another, for a rehearsal."""

import math
from functools import partial, singledispatch
from typing import Any

from dragon_ms.config.model.transformer import TransformerSettings

_WIDTH, _VOCABULARY, _NEURONS = 16, 32, 16


@singledispatch
def miniature(settings: Any, ways: int, ranks: int) -> dict[str, Any]:
    """A `model_config` that `model_parallel` splits so many `ways`, and whose weights divide among `ranks`."""
    model = settings.to_mapping(stated_only=True)
    model.pop("mlp_internal_dim_multiplier", None)
    neurons = math.lcm(_NEURONS * ways, ranks) * settings.n_head
    model |= {"n_embd": _WIDTH, "latent_total": neurons, "vocab_size": math.lcm(_VOCABULARY, ranks)}
    if settings.sequence_kernel.memory_system.startswith(("mamba2", "mamba3")):
        heads = settings.mamba.ngroups * math.lcm(2, ways)
        model["mamba"] = model.get("mamba", {}) | {"expand": heads, "headdim": _WIDTH, "d_state": 8}
    if settings.latent_fanout_schedule:  # the same layers are narrow, at half the neurons
        wide = settings.latent_totals.count(settings.latent_total)
        model["latent_total"] = 2 * neurons
        model["latent_fanout_schedule"] = {"type": "late_layer", "base_latent_total": neurons, "last_layers": wide}
    if settings.summary_memory.write_trigger_token_ids:
        model["summary_memory"] |= {"write_trigger_text": None, "write_trigger_token_ids": [1]}
    if "attention" in (name := settings.residual_connector):
        model[name] = model.get(name, {}) | {"num_heads": math.gcd(getattr(settings, name).num_heads, _WIDTH)}
    return model


@miniature.register
def _(settings: TransformerSettings, ways: int, ranks: int) -> dict[str, Any]:
    groups, divisible = max(ways, 2), partial(math.lcm, ranks)
    model = settings.to_mapping(stated_only=True)
    model.pop("max_position_embeddings", None)
    return model | {
        "n_embd": divisible(_WIDTH),
        "n_head": groups * min(settings.n_head // settings.num_key_value_heads, 2),
        "num_key_value_heads": groups,
        "head_dim": divisible(4),
        "intermediate_size": divisible(2 * _WIDTH),
        "vocab_size": divisible(_VOCABULARY),
    }
