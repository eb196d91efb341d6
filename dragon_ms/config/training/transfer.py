"""`training.init_transfer`: how the weights in `load_checkpoint` are adapted before the first step."""

from collections.abc import Iterator

from pydantic import model_validator

from dragon_ms.config import dialects
from dragon_ms.config.loader.section import BadKey, Count, Fraction, Natural, OptionalPath, Section

FROM_INTERFACE = (
    "preserve_interface_input_embedding",
    "preserve_interface_output_head",
    "interface_output_head_blend_alpha",
)
_FROM_REFERENCE = (
    *("match_fresh_rms", "backbone_blend_alpha", "decoder_blend_alpha", "norm_blend_alpha"),
    *("preserve_fresh_decoder", "preserve_fresh_norm"),
)


class InitTransfer(Section, dialect=dialects.INIT_TRANSFER):
    """Mixes the loaded weights with a reference: the interface checkpoint if there is one, else fresh weights."""

    fresh_vocabulary: bool = False
    """Starts the embedding and the head afresh, for this job's tokenizer."""
    interface_checkpoint_path: OptionalPath = None
    """A second model, which is then the reference."""
    preserve_interface_input_embedding: bool = False
    """Takes the embedding from the interface checkpoint."""
    preserve_interface_output_head: bool = False
    """Takes the head from the interface checkpoint."""
    interface_output_head_blend_alpha: Fraction | None = None
    """The interface checkpoint's share of the head."""
    match_fresh_rms: bool = False
    """Scales each backbone tensor to the root mean square of the reference's."""
    backbone_blend_alpha: Fraction | None = None
    """The share of the loaded backbone that stays; the rest is the reference's."""
    fresh_top_heads: Natural = 0
    """This many of the last heads come from the reference, decoder rows included."""
    decoder_blend_alpha: Fraction | None = None
    """A further blend, of the decoder alone."""
    norm_blend_alpha: Fraction | None = None
    """A further blend, of the norm alone."""
    preserve_fresh_decoder: bool = False
    """Takes the decoder from the reference."""
    preserve_fresh_norm: bool = False
    """Takes the norm from the reference."""
    backbone_grad_scale: Fraction | None = None
    """A factor on the learning rate of all but the embedding, the head, and a decoder or norm that is preserved."""
    backbone_grad_scale_steps: Count | None = None
    """The first steps, for which that factor applies."""

    @property
    def enabled(self) -> bool:
        return self.to_mapping() != InitTransfer().to_mapping()

    @property
    def reads_interface_ends(self) -> bool:
        """Whether the embedding or the head is to come from the interface checkpoint."""
        return any(map(self._is_set, FROM_INTERFACE))

    def unused(self) -> Iterator[str]:
        if not (self.fresh_top_heads or any(map(self._is_set, (*FROM_INTERFACE, *_FROM_REFERENCE)))):
            yield "interface_checkpoint_path"
        if self.preserve_fresh_decoder:
            yield "decoder_blend_alpha"
        if self.preserve_fresh_norm:
            yield "norm_blend_alpha"

    def _is_set(self, key: str) -> bool:
        return getattr(self, key) is not None and getattr(self, key) is not False

    @model_validator(mode="after")
    def _check_pairs(self) -> "InitTransfer":
        for key in filter(self._is_set, FROM_INTERFACE):
            if self.interface_checkpoint_path is None:
                raise BadKey(key, "needs interface_checkpoint_path")
            if self.fresh_vocabulary:
                raise BadKey(key, "keeps the interface checkpoint's vocabulary, but fresh_vocabulary is set; keep one")
        if self.preserve_interface_output_head and self.interface_output_head_blend_alpha is not None:
            raise BadKey("interface_output_head_blend_alpha", "excludes preserve_interface_output_head; keep one")
        if (self.backbone_grad_scale is None) != (self.backbone_grad_scale_steps is None):
            raise BadKey("backbone_grad_scale", "and backbone_grad_scale_steps go together; set both or neither")
        return self
