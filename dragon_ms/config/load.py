"""From a YAML file or a mapping to checked settings, and back."""

import copy
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from dragon_ms.config.architecture import Architecture
from dragon_ms.config.explain import validate
from dragon_ms.config.layers import Overrides, apply_overrides, read_with_bases
from dragon_ms.config.model import architecture_of
from dragon_ms.config.root import Config
from dragon_ms.config.section import Section, flatten
from dragon_ms.config.yaml_file import Document, to_yaml

logger = logging.getLogger(__name__)


def load_config(path: str | Path, overrides: Overrides = ()) -> Config:
    """Reads a YAML file over its `base_config` files, applies the overrides, and checks the result."""
    return _parse(read_with_bases(Path(path)), overrides)


def parse_config(mapping: Mapping[str, Any], overrides: Overrides = ()) -> Config:
    """The same from a mapping. To change a Config, pass its `to_mapping(stated_only=True)` with overrides."""
    return _parse(Document(copy.deepcopy(dict(mapping))), overrides)


def parse_model_settings(mapping: Mapping[str, Any] | Architecture) -> Architecture:
    """Checks a `model_config` mapping."""
    return validate(architecture_of(mapping), mapping if isinstance(mapping, Architecture) else dict(mapping))


def dump_config(config: Config) -> str:
    """The resolved settings as YAML. Loading it gives an equal Config, less any access token."""
    values = config.to_mapping()
    if "max_device_memory" not in config.context.model_fields_set:  # stating its default would limit the device
        del values["context"]["max_device_memory"]
    if "vocab_emb_dp" not in config.parallel_config.model_fields_set and config.model_settings.splits_vocabulary:
        del values["parallel_config"]["vocab_emb_dp"]
    return to_yaml(values)


def _parse(document: Document, overrides: Overrides) -> Config:
    if not document.values.get("callbacks"):
        document.values["callbacks"] = []  # so that an override can name a callback by its type
    apply_overrides(document, overrides)
    config = validate(Config, document.values, document.origins)
    if keys := list(_keys_without_effect(config, document.values)):
        logger.warning("These keys have no effect here: %s", ", ".join(keys))
    return config


def _keys_without_effect(section: Any, given: Any, prefix: str = "") -> Iterator[str]:
    if isinstance(section, tuple) and isinstance(given, list):
        for index, (entry, given_entry) in enumerate(zip(section, given, strict=False)):
            yield from _keys_without_effect(entry, given_entry, f"{prefix}{index}.")
    if not (isinstance(section, Section) and isinstance(given, Mapping)):
        return
    fields, stated = section.field_of_key(), dict(flatten(given))
    yield from (prefix + key for key in given if key in section.inert)
    yield from (prefix + key for key in section.unused() if key in stated and not _is_default(section, key))
    for key in given:
        if key in fields:
            yield from _keys_without_effect(getattr(section, fields[key]), given[key], f"{prefix}{key}.")


def _is_default(section: Section, key: str) -> bool:
    """A resolved config.yaml states every key; those left at their defaults are not worth a notice."""
    name, _, rest = key.partition(".")
    value, field = getattr(section, name), type(section).model_fields[name]
    if rest:
        return _is_default(value, rest)
    return value == field.get_default(call_default_factory=True, validated_data=dict(section))
