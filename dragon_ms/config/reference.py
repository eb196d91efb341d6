"""The settings as a page of Markdown tables. `python -m dragon_ms.config.reference docs` writes it and the schema."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from dragon_ms.config.job import Config
from dragon_ms.config.loader.errors import sections_in
from dragon_ms.config.loader.section import Section
from dragon_ms.config.schema import schema_text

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
    kinds = _choices(section.model_fields["type"].annotation) if "type" in section.model_fields else []
    if "model_type" in section.model_fields and section.model_fields["model_type"].is_required():
        kinds = _choices(section.model_fields["model_type"].annotation)
    return f"{path}: {kinds[0]}" if len(kinds) == 1 else path or "Top level"


def _table(section: type[Section], titles: dict[type[Section], str]) -> str:
    lines = [f"## {titles[section]}", "", _one_line(section.__doc__ or "")]
    if section.model_fields:
        lines += ["", "| Key | Default | Meaning |", "|---|---|---|"]
    for name, field in section.model_fields.items():
        if name == "type" and len(_choices(field.annotation)) == 1:
            continue  # the title gives it
        keys = [field.alias or name, *(alias for alias, own in section.aliases.items() if own == name)]
        lines.append(f"| {_names(keys)} | {_default(field)} | {_meaning(field, titles)} |")
    notes = [f"`{key}` stands for `{home}`." for key, home in section.moved.items()]
    notes += [f"Accepted without effect: {_names(section.inert)}."] * bool(section.inert)
    notes += [f"Refused when they ask for anything: {_names(section.refused)}."] * bool(section.refused)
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


if __name__ == "__main__":
    for file, content in generated_files().items():
        (Path(sys.argv[1]) / file).write_text(content, encoding="utf-8")
