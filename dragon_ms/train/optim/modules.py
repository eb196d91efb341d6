"""The parts of a model that settings can name. A weight belongs to one by its name, whatever the architecture."""

from fnmatch import fnmatchcase

from dragon_ms.config.training.rate_scales import Module

ENDS: tuple[Module, ...] = ("embedding", "output_head")
_PATTERNS: dict[Module, tuple[str, ...]] = {
    "embedding": ("embed",),
    "output_head": ("lm_head",),
    "shared_lowrank_encoder": ("encoder", "encoder_v"),
    "shared_lowrank_decoder": ("decoder",),
    "shared_lowrank_decay": ("rwkv_time_decay",),
    "mamba": ("mamba.*",),
    "residual_modules": ("mhc*", "*attention_residual*"),
    "normalization": ("*norm*",),
    "attention": ("*attention*",),
}


def module_of(weight: str) -> Module:
    matches = (module for module, patterns in _PATTERNS.items() if any(fnmatchcase(weight, each) for each in patterns))
    return next(matches, "other_backbone")
