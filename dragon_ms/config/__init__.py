"""Frozen, typed settings, read from MindFormers' YAML dialect. Nothing here imports a framework."""

from dragon_ms.config.job import Config
from dragon_ms.config.load import derive_config, dump_config, load_config, parse_config, parse_model_settings
from dragon_ms.config.model.architecture import Architecture
from dragon_ms.config.model.bdh import BDHSettings

__all__ = [
    "Architecture",
    "BDHSettings",
    "Config",
    "derive_config",
    "dump_config",
    "load_config",
    "parse_config",
    "parse_model_settings",
]
