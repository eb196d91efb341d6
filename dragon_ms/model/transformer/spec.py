"""The Transformer's weights, state, work and manifest entries. A matrix is [in, out]."""

import math
from typing import Any

import numpy as np

from dragon_ms.config.model.transformer import TransformerSettings
from dragon_ms.model.declarations import Shape, StateSpec, WeightSpec, filled


def _normal(shape: Shape, axes: str, std: float) -> WeightSpec:
    return WeightSpec(shape, axes, lambda rng: np.float32(std) * rng.standard_normal(shape, np.float32))


def layer_weights(settings: TransformerSettings) -> dict[str, WeightSpec]:
    """By their names within a layer."""
    width, units, std = settings.n_embd, settings.intermediate_size, settings.initializer_range
    queries, keys = settings.n_head * settings.head_dim, settings.num_key_value_heads * settings.head_dim
    writing_std = std / math.sqrt(2 * settings.n_layer)
    return {
        "attention_norm": filled((width,), "d", 1),
        "attention.q_proj": _normal((width, queries), "dk", std),
        "attention.k_proj": _normal((width, keys), "dk", std),
        "attention.v_proj": _normal((width, keys), "dk", std),
        "attention.o_proj": _normal((queries, width), "kd", writing_std),
        "mlp_norm": filled((width,), "d", 1),
        "mlp.gate_proj": _normal((width, units), "df", std),
        "mlp.up_proj": _normal((width, units), "df", std),
        "mlp.down_proj": _normal((units, width), "fd", writing_std),
    }


def layer_prefix(layer: int) -> str:
    return f"layers.{layer}."


def weights(settings: TransformerSettings, vocabulary: int) -> dict[str, WeightSpec]:
    width, std, layer = settings.n_embd, settings.initializer_range, layer_weights(settings)
    return {
        "embed": _normal((vocabulary, width), "vd", std),
        **{layer_prefix(index) + name: spec for index in range(settings.n_layer) for name, spec in layer.items()},
        "final_norm": filled((width,), "d", 1),
        "lm_head": _normal((width, vocabulary), "dv", std),
    }


def _cache(settings: TransformerSettings) -> tuple[StateSpec, ...]:
    """A layer's cache: the latest tokens, oldest first, and which of its places hold one of the current document."""
    window = settings.max_position_embeddings
    sizes = {"key_value_heads": settings.num_key_value_heads, "window": window, "head_dim": settings.head_dim}
    keys, values = StateSpec("keys", sizes, "bk__"), StateSpec("values", sizes, "bk__")
    return keys, values, StateSpec("filled", {"window": window}, "b_")


def state(settings: TransformerSettings) -> tuple[tuple[StateSpec, ...], ...]:
    return (_cache(settings),) * settings.n_layer


def layer_flops(settings: TransformerSettings, layer: int) -> int:
    """For a token: the seven products with weights, and attention over half a sample on average."""
    matrices = sum(math.prod(spec.shape) for spec in layer_weights(settings).values() if len(spec.shape) == 2)
    return 2 * matrices + 2 * settings.seq_length * settings.n_head * settings.head_dim


def model_spec(settings: TransformerSettings) -> dict[str, Any]:
    sizes = ("n_embd", "n_head", "n_layer", "num_key_value_heads", "head_dim", "intermediate_size")
    return {
        "arch": settings.model_type,
        **{name: getattr(settings, name) for name in (*sizes, "max_position_embeddings")},
        "shared_layer_weights": False,
        "sequence_kernel": "softmax_attention",
    }
