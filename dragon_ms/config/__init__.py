"""Frozen, typed settings, read from MindFormers' YAML dialect. Nothing here imports a framework."""

from dragon_ms.config.architecture import Architecture
from dragon_ms.config.load import derive_config, dump_config, load_config, parse_config, parse_model_settings
from dragon_ms.config.model import ModelSettings
from dragon_ms.config.root import Config

__all__ = [
    "Architecture",
    "Config",
    "ModelSettings",
    "derive_config",
    "dump_config",
    "load_config",
    "parse_config",
    "parse_model_settings",
]
