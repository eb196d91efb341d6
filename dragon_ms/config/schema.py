"""The settings as a JSON Schema, for editors. It checks names, choices and ranges; the loader has the last word."""

import json
from collections.abc import Mapping
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from dragon_ms.config.job import Config
from dragon_ms.config.loader.section import Section, Spellings

Schema = dict[str, Any]
_SHORT_FORMS = {"string": "", "number": 1}


def json_schema() -> Schema:
    schema = Config.model_json_schema(schema_generator=_AsWritten)
    schema["properties"]["base_config"] = {
        "description": "Files that this one is laid over, relative to it.",
        "type": ["string", "array"],
    }
    return {"$schema": _AsWritten.schema_dialect, **schema}


def schema_text() -> str:
    """A line for each key, so that a change to one setting is a change to one line."""

    def text(value: Any, depth: int, is_keys: bool = False) -> str:
        if not isinstance(value, dict) or not (is_keys or "properties" in value):
            return json.dumps(value, ensure_ascii=False)
        indent = "  " * depth
        lines = (f'{indent}  "{key}": {text(value[key], depth + 1, key in ("properties", "$defs"))}' for key in value)
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"

    return text(json_schema(), 0) + "\n"


class _AsWritten(GenerateJsonSchema):
    """Describes what a file may hold, which is more than the parsed settings do."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def field_is_required(self, field: Any, total: bool) -> bool:
        return False  # a base may give it

    def tagged_union_schema(self, schema: Any) -> Schema:
        return {"anyOf": super().tagged_union_schema(schema)["oneOf"]}  # a base may give the type

    def function_before_schema(self, schema: Any) -> Schema:
        parsed, convert = self.generate_inner(schema["schema"]), schema["function"]["function"]
        if isinstance(convert, Spellings):
            return parsed | {"enum": [*parsed["enum"], *convert.aliases]}
        if hasattr(convert, "__self__"):  # a section's own validator
            return parsed
        return {"anyOf": [parsed, {"type": ["string", "number", "array"]}]}

    def model_schema(self, schema: Any) -> Schema:
        table, section = super().model_schema(schema), schema["cls"]
        assert issubclass(section, Section)
        keys = table["properties"]
        keys |= {alias: keys[name] | {"description": f"Another name of `{name}`."} for alias, name in _aliases(section)}
        keys |= {key: {"description": f"Stands for `{home}`."} for key, home in section.moved.items()}
        keys |= {key: {"description": "No effect."} for key in section.inert}
        keys |= {key: {"description": f"Not supported: {rule.feature}."} for key, rule in section.refused.items()}
        short = [kind for kind, sample in _SHORT_FORMS.items() if isinstance(section.prepare(sample), Mapping)]
        del table["title"]
        return table | {"type": ["object", "null", *short]}


def _aliases(section: type[Section]) -> list[tuple[str, str]]:
    return [(alias, section.model_fields[name].alias or name) for alias, name in section.aliases.items()]
