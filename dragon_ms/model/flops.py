"""The work of a dense BDH, counted from its mathematics. Model FLOP utilisation is measured against this."""

from functools import singledispatch
from typing import Any

from dragon_ms.config.model.architecture import Architecture
from dragon_ms.model.bdh.connectors import spec as connectors
from dragon_ms.model.bdh.memories import declaration_of
from dragon_ms.model.transformer import spec as transformer


@singledispatch
def _layer_flops(settings: Any, layer: int) -> int:
    """The block's three products with the neurons and its memory, as often as it runs, and the connector."""
    own = settings.of_layer(layer)
    block = 6 * own.n_embd * own.latent_total + declaration_of(own).flops_per_token(own, own.seq_length)
    blocks = block * settings.views(layer) * own.seq_length // settings.seq_length
    return blocks + settings.fast_steps * connectors.flops_per_token(settings, layer)


_layer_flops.register(transformer.layer_flops)


def forward_flops_per_token(settings: Architecture, seq_length: int | None = None) -> int:
    """The layers and the output head."""
    settings = settings.model_copy(update={"seq_length": seq_length or settings.seq_length})
    assert settings.vocab_size is not None
    layers = sum(_layer_flops(settings, layer) for layer in range(settings.n_layer))
    return layers + 2 * settings.n_embd * settings.vocab_size


def training_flops_per_token(settings: Architecture, seq_length: int | None = None) -> int:
    """The backward pass counts twice the forward one; recomputation does not count."""
    return 3 * forward_flops_per_token(settings, seq_length)
