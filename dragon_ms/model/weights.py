"""Every weight of a model, by its name in checkpoints and exports."""

import math
from collections.abc import Callable, Mapping
from functools import partial, singledispatch
from typing import Any

import numpy as np

from dragon_ms.config.model.architecture import Architecture
from dragon_ms.config.model.bdh import BDHSettings
from dragon_ms.errors import CheckpointError, ConfigError
from dragon_ms.model import draws
from dragon_ms.model.bdh.connectors import spec as connectors
from dragon_ms.model.bdh.memories import declaration_of
from dragon_ms.model.bdh.memories.linear_attention_spec import retuned
from dragon_ms.model.declarations import Shape, WeightSpec, filled
from dragon_ms.model.transformer import spec as transformer


def weight_specs(settings: Architecture) -> dict[str, WeightSpec]:
    if settings.vocab_size is None:
        raise ConfigError("model_config.vocab_size is not set, and there is no tokenizer here to take it from.")
    return _specs(settings, settings.vocab_size)


@singledispatch
def _specs(settings: Any, vocabulary: int) -> dict[str, WeightSpec]:
    width, heads, neurons = settings.n_embd, settings.n_head, settings.latent_per_head
    return {
        "embed": WeightSpec((vocabulary, width), "vd", partial(draws.embed, settings)),
        "encoder": WeightSpec((heads, width, neurons), "hdn", partial(draws.encoder, settings)),
        "encoder_v": WeightSpec((heads, width, neurons), "hdn", partial(draws.encoder, settings)),
        "decoder": WeightSpec(
            (heads, neurons, width), "hnd", partial(draws.decoder, settings), flat_shape=(heads * neurons, width)
        ),
        "lm_head": WeightSpec((width, vocabulary), "dv", partial(draws.lm_head, settings)),
        **_norm_specs(settings),
        **declaration_of(settings).weights(settings),
        **connectors.weights(settings),
    }


_specs.register(transformer.weights)


def _norm_specs(settings: BDHSettings) -> dict[str, WeightSpec]:
    norm, specs = settings.normalization, {}
    if norm.affine:
        specs["norm.gamma"] = filled((settings.n_embd,), "d", 1)
        specs["norm.beta"] = filled((settings.n_embd,), "d", 0)
    if norm.kind in ("dynamic_tanh", "derf"):
        specs["norm.alpha"] = filled((1,), "_", norm.alpha_init)
    if norm.kind == "derf":
        specs["norm.shift"] = filled((1,), "_", norm.shift_init)
    return specs


def read_under(
    settings: Architecture, stored: Architecture, read: Callable[..., np.ndarray]
) -> Callable[..., np.ndarray]:
    """`read(name, box)` of a stored model, for one with other settings: RoPE's frequencies follow those."""
    if not (isinstance(settings, BDHSettings) and isinstance(stored, BDHSettings)):
        return read
    if (settings.rotary_embedding, settings.rope_theta) == (stored.rotary_embedding, stored.rope_theta):
        return read

    def adapted(name: str, box: tuple[slice, ...] | None = None) -> np.ndarray:
        return retuned(read(name), stored, settings)[box or ...] if name == "rope_frequencies" else read(name, box)

    return adapted


def parameter_count(settings: Architecture) -> int:
    return sum(math.prod(spec.shape) for spec in weight_specs(settings).values() if spec.trainable)


def check_fit(settings: Architecture, shapes: Mapping[str, Shape]) -> None:
    """Refuse a set of tensors that is not exactly this model's, naming every difference."""
    specs = weight_specs(settings)
    differences = [f"{name} is missing" for name in specs if name not in shapes]
    differences += [f"{name} is not a weight of this model" for name in shapes if name not in specs]
    differences += [
        f"{name} has shape {list(shapes[name])}, not {list(spec.export_shape)}"
        for name, spec in specs.items()
        if name in shapes and tuple(shapes[name]) not in (spec.shape, spec.export_shape)
    ]
    if differences:
        raise CheckpointError("The weights do not fit the model's settings: " + "; ".join(differences) + ".")
