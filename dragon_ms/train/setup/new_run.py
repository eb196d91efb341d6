"""Refuses settings that ask for something which the run would not do.

These hold for a run's first step only. A run that has begun goes on as it was, and its folder can always be read.
"""

from dragon_ms.config import BDHSettings, Config
from dragon_ms.errors import ConfigError
from dragon_ms.model.weights import weight_specs
from dragon_ms.parallel.layout import check_optimizer_split


def check_new_run(config: Config) -> None:
    """`config` has its `vocab_size`."""
    settings = config.training_model_settings
    if isinstance(settings, BDHSettings):
        _check_variants_act(settings)
    if config.optimizer.type == "Muon":
        config.optimizer.muon.targets(weight_specs(settings))
    if config.tokenizer:
        config.tokenizer.check_followed()
    check_optimizer_split(config)


def _check_variants_act(settings: BDHSettings) -> None:
    if settings.quant.enable and settings.quant.quantises_nothing:
        raise ConfigError(
            "quant.enable is true, but nothing is quantised: target_modules is empty, or every format is fp16. "
            "Remove those keys to get the protocol's."
        )
    if settings.mhc.enabled and "mhc" not in settings.variants:
        raise ConfigError(
            "mhc has one stream and one view, which is the plain model. Set mhc.num_streams to 2 or more."
        )
