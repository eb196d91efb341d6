"""Reads one YAML file into plain values, strictly, and remembers the line of every key."""

import json
import re
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from dragon_ms.config.loader.errors import KeyPath
from dragon_ms.errors import ConfigError

MAX_BYTES = 1 << 20
MAX_VALUES = 100_000
"""Values in a file once its aliases are expanded."""
MAX_DEPTH = 32

_MERGE_TAG = "tag:yaml.org,2002:merge"
_DROPPED_RESOLVERS = ("float", "int", "timestamp", "value")
# Word processors, web pages and Chinese keyboards put these where YAML wants a space, a colon or a comma.
_LOOK_ALIKES = re.compile("[\u00a0\u2000-\u200b\u202f\u3000\ufeff\uff0c\uff1a]")
_INTEGER = r"[-+]?(?:0x[0-9a-fA-F_]+|[0-9][0-9_]*)$"
_FLOAT = (
    r"(?:[-+]?(?:[0-9][0-9_]*\.?[0-9_]*|\.[0-9][0-9_]*)(?:[eE][-+]?[0-9]+)?|[-+]?\.(?:inf|Inf|INF)|\.(?:nan|NaN|NAN))$"
)


class _Loader(yaml.SafeLoader):
    """Reads numbers as YAML 1.2 does: `1e-4` is one, `010` is ten, and `12:30` and dates are text."""

    depth = 0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            problem = f"it is nested more than {MAX_DEPTH} levels deep"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=self.get_mark())
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def fetch_more_tokens(self) -> None:
        try:
            super().fetch_more_tokens()
        except (ValueError, OverflowError) as error:  # the scanner converts `\U00110000` and `%YAML 1.N` unchecked
            problem = "an escape or a number is out of range; put a text with backslashes in single quotes"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=self.get_mark()) from error


class _Dumper(yaml.SafeDumper):
    """Quotes whatever either kind of reader would take for a number, and keeps lists of plain values on one line."""


class _Written:
    """A number that remembers its spelling, for keys that take text: a folder may be called `1e-3` or `007`."""

    spelling = ""

    def __str__(self) -> str:
        return self.spelling


class _WrittenInt(_Written, int):
    pass


class _WrittenFloat(_Written, float):
    pass


def _number(loader: _Loader, node: yaml.ScalarNode) -> int | float:
    is_int = node.tag.endswith("int")
    digits = node.value.replace("_", "")
    value = int(digits, 16 if "x" in digits else 10) if is_int else loader.construct_yaml_float(node)
    if str(value) == node.value:
        return value
    written = _WrittenInt(value) if is_int else _WrittenFloat(value)
    written.spelling = node.value
    return written


def _spelling(dumper: _Dumper, number: _Written) -> yaml.ScalarNode:
    return dumper.represent_scalar(f"tag:yaml.org,2002:{'int' if isinstance(number, int) else 'float'}", str(number))


def _text(dumper: _Dumper, text: str) -> yaml.ScalarNode:
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style=None if text.isprintable() else '"')


def _list(dumper: _Dumper, items: list[Any]) -> yaml.SequenceNode:
    on_one_line = not any(isinstance(item, dict) for item in items)
    return dumper.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=on_one_line)


_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if not tag.endswith(_DROPPED_RESOLVERS)]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
for _dialect in (_Loader, _Dumper):
    _dialect.add_implicit_resolver("tag:yaml.org,2002:int", re.compile(_INTEGER), list("-+0123456789"))
    _dialect.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(_FLOAT), list("-+.0123456789"))
for _kind, _written in (("int", _WrittenInt), ("float", _WrittenFloat)):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", _number)
    _Dumper.add_representer(_written, _spelling)
_Dumper.add_representer(list, _list)
_Dumper.add_representer(str, _text)


@dataclass
class Document:
    """Nested plain values, and where each key was written."""

    values: Any
    origins: dict[KeyPath, str] = field(default_factory=dict)


def read_yaml(path: Path) -> Document:
    """The file's top-level table. UTF-8, UTF-16 and UTF-32 are read, with or without a byte-order mark."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: cannot read the settings file: {error.strerror}") from error
    if len(content) > MAX_BYTES:
        raise ConfigError(f"{path}: is over {MAX_BYTES >> 20} MiB, too large for a settings file")
    document = parse_yaml(_decode(content, path), str(path))
    if not isinstance(document.values, dict):
        found = "is empty" if document.values is None else "is not a table of `key: value` lines"
        raise ConfigError(f"{path}: {found}; `dragon recipe` writes a file to start from")
    return document


def parse_yaml(text: str, name: str) -> Document:
    """Parses YAML text; `name` stands for it in errors and origins."""
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        builder = _Builder(loader, name)
        values = None if root is None else builder.build(root, ())
        if builder.repeats:
            raise ConfigError("\n".join(builder.repeats.values()))
        return Document(values, builder.origins)
    except yaml.MarkedYAMLError as error:
        raise ConfigError(_syntax_error(error, text, name)) from error
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ConfigError(f"{name}:{line}: holds the control character {error.character!r}; remove it") from error


def to_yaml(values: Any) -> str:
    """YAML text that `parse_yaml` reads back to the same values."""
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)


def _decode(content: bytes, path: Path) -> str:
    encoding = json.detect_encoding(content)  # YAML and JSON tell their encodings by the same first bytes
    try:
        return content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}:{line}: is not UTF-8 or UTF-16 text; save the file as UTF-8") from error


def _syntax_error(error: yaml.MarkedYAMLError, text: str, name: str) -> str:
    mark = error.problem_mark or error.context_mark
    line, rest = (mark.line + 1, text[mark.index :]) if mark else (1, "")
    problem = ", ".join(part for part in (error.context, error.problem) if part)
    if rest.startswith("\t"):
        problem = "a tab stands where YAML allows only spaces"
    elif rest.startswith("```"):
        problem = "it has a Markdown fence (```); remove that line"
    elif error.context_mark and error.context_mark.line + 1 != line:
        problem += f" (it began on line {error.context_mark.line + 1})"
    # The parser stumbles on a look-alike in the same line or the next.
    for number, written in list(enumerate(text.splitlines(), 1))[max(line - 2, 0) : line]:
        if found := _look_alike(written.partition("#")[0]):
            return f"{name}:{number}: is not valid YAML: {problem}. The line {found}"
    return f"{name}:{line}: is not valid YAML: {problem}"


def _look_alike(text: str) -> str | None:
    found = _LOOK_ALIKES.search(text)
    return found and f"holds a {unicodedata.name(found[0]).lower()} (U+{ord(found[0]):04X}); retype it in ASCII"


class _Builder:
    """Copies a node graph into a tree, so that changing one use of an anchor leaves the others alone."""

    def __init__(self, loader: _Loader, name: str) -> None:
        self.loader = loader
        self.name = name
        self.origins: dict[KeyPath, str] = {(): name}
        self.repeats: dict[yaml.Node, str] = {}
        self.visits = 0

    def build(self, node: yaml.Node, path: KeyPath) -> Any:
        self._count(node, len(path))
        if isinstance(node, yaml.ScalarNode):
            try:
                return self.loader.construct_object(node)
            except (ValueError, KeyError, AttributeError, IndexError) as error:  # a value that belies its `!!tag`
                raise ConfigError(f"{self._where(node)}: cannot read the value of {'.'.join(path)}") from error
        if node.tag not in (yaml.SafeLoader.DEFAULT_MAPPING_TAG, yaml.SafeLoader.DEFAULT_SEQUENCE_TAG):
            raise ConfigError(f"{self._where(node)}: has the tag {node.tag}; only plain tables and lists are read")
        if isinstance(node, yaml.SequenceNode):
            return [self._child(item, item, (*path, str(index))) for index, item in enumerate(node.value)]
        return {key: self._child(*nodes, (*path, key)) for key, nodes in self._entries(node, path, len(path)).items()}

    def _child(self, written_at: yaml.Node, node: yaml.Node, path: KeyPath) -> Any:
        self.origins[path] = self._where(written_at)
        return self.build(node, path)

    def _entries(self, node: yaml.Node, path: KeyPath, depth: int) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        """A table's key and value nodes, with those that `<<` merges in."""
        if not isinstance(node, yaml.MappingNode):
            raise ConfigError(f"{self._where(node)}: `<<` merges tables only")
        merged: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        own: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        self._count(node, depth)
        for key, value in node.value:
            self._count(key, depth)
            if key.tag == _MERGE_TAG:
                for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    merged = self._entries(source, path, depth + 1) | merged
            elif not isinstance(key, yaml.ScalarNode):
                raise ConfigError(f"{self._where(key)}: a key must be a plain name")
            elif found := _look_alike(key.value):
                raise ConfigError(f"{self._where(key)}: the key {key.value.strip()} {found}")
            elif key.value in own:
                name, first = ".".join((*path, key.value)), own[key.value][0].start_mark.line + 1
                self.repeats[key] = f"{self._where(key)}: {name} is repeated (first on line {first}); merge the two"
            else:
                own[key.value] = (key, value)
        return merged | own

    def _count(self, node: yaml.Node, depth: int) -> None:
        self.visits += 1
        if depth > MAX_DEPTH:
            raise ConfigError(f"{self._where(node)}: is nested more than {MAX_DEPTH} levels deep, or contains itself")
        if self.visits > MAX_VALUES:
            raise ConfigError(f"{self.name}: expands to more than {MAX_VALUES:,} values; check its aliases")

    def _where(self, node: yaml.Node) -> str:
        return f"{self.name}:{node.start_mark.line + 1}"
