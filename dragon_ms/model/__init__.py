"""BDH and its baseline. Their declarations (`weights`, `state`, `init`, `flops`) import no framework; the Cells do."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from dragon_ms.config.model.architecture import Architecture
from dragon_ms.config.model.bdh import BDHSettings
from dragon_ms.config.model.transformer import TransformerSettings

if TYPE_CHECKING:
    from dragon_ms.model.language_model import LanguageModel
    from dragon_ms.ops.backends import Backend


def new_model(
    settings: Architecture,
    stage_of_layer: Sequence[int] | None = None,
    backend: "Backend | None" = None,
    whole_history: bool = False,
) -> "LanguageModel":
    """The Cell of these settings' architecture, without weights. `BDH` describes the arguments."""
    if isinstance(settings, TransformerSettings):
        from dragon_ms.model.transformer.transformer import Transformer

        return Transformer(settings, stage_of_layer, backend)
    from dragon_ms.model.bdh.model import BDH

    assert isinstance(settings, BDHSettings)
    return BDH(settings, stage_of_layer, backend, whole_history)


def build_model(settings: Architecture, seed: int = 0) -> "LanguageModel":
    """A model with fresh weights, in evaluation mode."""
    from dragon_ms.model.init import initial_weights

    model = new_model(settings)
    model.load_weights(initial_weights(settings, seed))
    return model
