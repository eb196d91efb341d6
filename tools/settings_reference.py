"""Writes the settings as Markdown tables and as a JSON Schema: `python tools/settings_reference.py docs`."""

import json
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_jsonable_python

from dragon_ms.config.job import Config
from dragon_ms.config.loader.errors import sections_in
from dragon_ms.config.loader.section import Section, Spellings
from dragon_ms.config.registry import PartSettings

_INTRODUCTION = """\
# Settings reference

Every key of a YAML file. [Configuration](configuration.md) describes the dialect, and
[settings.schema.json](settings.schema.json) gives editors the types and ranges. `make settings-reference` writes both
files from `dragon_ms/config/`."""


def generated_files() -> dict[str, str]:
    return {"settings.md": reference_text(), "settings.schema.json": schema_text()}


def reference_text() -> str:
    homes: dict[type[Section], list[str]] = {}
    for section, path in _walk(Config, ""):
        homes.setdefault(section, []).append(path)
    titles = {section: _title(section, paths[0]) for section, paths in homes.items()}
    return "\n\n".join([_INTRODUCTION, *(_table(section, titles) for section in homes)]) + "\n"


def _walk(section: type[Section], path: str) -> Iterator[tuple[type[Section], str]]:
    yield section, path
    for name, field in section.model_fields.items():
        for inner in sections_in(field.annotation):
            yield from _walk(inner, f"{path}.{field.alias or name}".lstrip("."))


def _title(section: type[Section], path: str) -> str:
    if issubclass(section, PartSettings):
        return f"{path}: {section.part_name}"
    kinds = _choices(section.model_fields["type"].annotation) if "type" in section.model_fields else []
    if "model_type" in section.model_fields and section.model_fields["model_type"].is_required():
        kinds = _choices(section.model_fields["model_type"].annotation)
    return f"{path}: {kinds[0]}" if len(kinds) == 1 else path or "Top level"


def _table(section: type[Section], titles: dict[type[Section], str]) -> str:
    lines = [f"## {titles[section]}", "", _one_line(section.__doc__ or "")]
    if section.model_fields:
        lines += ["", "| Key | Default | Meaning |", "|---|---|---|"]
    for name, field in section.model_fields.items():
        if name == getattr(section, "name_key", None) or (name == "type" and len(_choices(field.annotation)) == 1):
            continue  # the title gives it
        keys = [field.alias or name, *(alias for alias, own in section.aliases.items() if own == name)]
        lines.append(f"| {_names(keys)} | {_default(field)} | {_meaning(field, titles)} |")
    notes = [f"`{key}` stands for `{home}`." for key, home in section.moved.items()]
    if section.ignored:
        notes.append(f"Accepted without effect: {_names(section.ignored)}.")
    if section.refused:
        notes.append(f"Refused when they ask for anything: {_names(section.refused)}.")
    return "\n".join([*lines, "", " ".join(notes)] if notes else lines)


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    if field.default_factory or field.default is None or isinstance(field.default, Section):
        return ""
    return f"`{_as_yaml(field.default)}`"


def _meaning(field: FieldInfo, titles: dict[type[Section], str]) -> str:
    meaning = _one_line(field.description or "")
    choices = [_as_yaml(choice) for choice in _choices(field.annotation)]
    if len(choices) > 1 and not all(f"`{choice}`" in meaning for choice in choices):
        meaning += f" One of {_names(choices)}."
    links = [_link(titles[section]) for section in dict.fromkeys(sections_in(field.annotation))]
    return f"{meaning} See {', '.join(links)}." if links else meaning


def _choices(annotation: Any) -> list[Any]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for inner in get_args(annotation) for choice in _choices(inner)]


def _link(title: str) -> str:
    anchor = title.lower().replace(".", "").replace(":", "").replace(" ", "-")
    return f"[{title.rpartition(': ')[2].rpartition('.')[2]}](#{anchor})"


def _as_yaml(value: Any) -> str:
    plain = to_jsonable_python(value)
    return plain if isinstance(plain, str) and plain.strip() == plain != "" else json.dumps(plain)


def _names(names: Any) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _one_line(text: str) -> str:
    return " ".join(text.split()).replace("|", "\\|")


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
        others = [kind for kind in ("string", "number", "array") if kind != parsed.get("type")]
        return {"anyOf": [parsed, {"type": others}]}

    def model_schema(self, schema: Any) -> Schema:
        table, section = super().model_schema(schema), schema["cls"]
        assert issubclass(section, Section)
        keys = table["properties"]
        if issubclass(section, PartSettings):
            if not section.part_name:
                return self._any_part(section)
            keys[section.name_key] = {"const": section.part_name}
        keys |= {alias: keys[name] | {"description": f"Another name of `{name}`."} for alias, name in _aliases(section)}
        keys |= {key: {"description": f"Stands for `{home}`."} for key, home in section.moved.items()}
        keys |= {key: {"description": "No effect."} for key in section.ignored}
        keys |= {key: {"description": f"Not supported: {rule.feature}."} for key, rule in section.refused.items()}
        short = [kind for kind, sample in _SHORT_FORMS.items() if isinstance(section.prepare(sample), Mapping)]
        del table["title"]
        return table | {"type": ["object", "null", *short]}

    def _any_part(self, kind: type[PartSettings]) -> Schema:
        """A built-in part with its keys, or any other name, which may be a user's, with any keys."""
        own = [each for each in kind.choices() if issubclass(each, PartSettings)]
        name = {"type": "string", "not": {"enum": [each.part_name for each in own]}}
        users = {"type": "object", "properties": {kind.name_key: name}, "required": [kind.name_key]}
        for each in own:
            each.model_rebuild()
        return {"anyOf": [*(self.generate_inner(each.__pydantic_core_schema__) for each in own), users]}


def _aliases(section: type[Section]) -> list[tuple[str, str]]:
    return [(alias, section.model_fields[name].alias or name) for alias, name in section.aliases.items()]


if __name__ == "__main__":
    for file, content in generated_files().items():
        (Path(sys.argv[1]) / file).write_text(content, encoding="utf-8")
