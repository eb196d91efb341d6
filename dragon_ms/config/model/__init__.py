"""`model.model_config`: each architecture, memory and variant, declared with its settings and without a framework."""

from collections.abc import Mapping
from typing import Annotated, Any, get_args

from pydantic import BeforeValidator, Field

from dragon_ms.config import dialects
from dragon_ms.config.loader.section import BadKey, Section
from dragon_ms.config.model.architecture import Architecture
from dragon_ms.config.model.bdh import BDHSettings
from dragon_ms.config.model.transformer import TransformerSettings

AnyArchitecture = BDHSettings | TransformerSettings
_BY_TYPE = {get_args(each.model_fields["model_type"].annotation)[0]: each for each in get_args(AnyArchitecture)}


class _Unknown(Section):
    """Reports the `model_type` alone: another architecture's keys would be reported one by one as unknown."""

    @classmethod
    def prepare(cls, given: Any) -> Any:
        raise BadKey(
            "model_type", f"is {given['model_type']!r}, which is not supported; choose {' or '.join(_BY_TYPE)}"
        )


def architecture_of(given: Any) -> Any:
    """The section that checks a `model_config` table."""
    if isinstance(given, Architecture):
        return type(given)
    is_stated = isinstance(given, Mapping) and "model_type" in given
    return _BY_TYPE.get(str(given["model_type"]), _Unknown) if is_stated else BDHSettings


class ModelSection(Section, dialect=dialects.MODEL):
    """MindFormers' wrapper around the model's settings."""

    settings: Annotated[
        AnyArchitecture, BeforeValidator(lambda given: architecture_of(given).model_validate(given))
    ] = Field(default_factory=BDHSettings, alias="model_config")
    """The model."""
