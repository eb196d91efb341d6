"""Reads one YAML 1.2 file into plain values, strictly, and remembers the line of every key."""

import io
import json
import re
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError
from ruamel.yaml.representer import SafeRepresenter

from dragon_ms.config.loader.errors import KeyPath
from dragon_ms.errors import ConfigError

MAX_BYTES = 1 << 20
MAX_VALUES = 100_000
"""Values in a file once its aliases are expanded."""
MAX_DEPTH = 32

_TAG = "tag:yaml.org,2002:"
# Word processors, web pages and Chinese keyboards put these where YAML wants a space, a colon or a comma.
_LOOK_ALIKES = re.compile("[\u00a0\u2000-\u200b\u202f\u3000\ufeff\uff0c\uff1a]")


class _Written:
    """A number that remembers its spelling, for keys that take text: a folder may be called `1e-3` or `007`."""

    spelling = ""

    def __str__(self) -> str:
        return self.spelling


class _WrittenInt(_Written, int):
    pass


class _WrittenFloat(_Written, float):
    pass


class _Representer(SafeRepresenter):
    """Writes numbers and texts so that MindFormers, which reads YAML 1.1, tells them apart as we do."""

    def text(self, text: str) -> ScalarNode:
        is_quoted = not text.isprintable() or re.fullmatch(r"[-+.0-9][-+.:_0-9]*", text)
        return self.represent_scalar(f"{_TAG}str", text, style='"' if is_quoted else None)

    def number(self, number: int | float) -> ScalarNode:
        node = self.represent_int(int(number)) if isinstance(number, int) else self.represent_float(float(number))
        node.value = str(number) if isinstance(number, _Written) else re.sub(r"^(-?\d+)e", r"\1.0e", node.value)
        return node

    def items(self, items: list[Any]) -> SequenceNode:
        on_one_line = not any(isinstance(item, dict) for item in items)
        return self.represent_sequence(f"{_TAG}seq", items, flow_style=on_one_line)

    yaml_representers = SafeRepresenter.yaml_representers | {
        str: text,
        list: items,
        **dict.fromkeys((float, _WrittenInt, _WrittenFloat), number),
    }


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
    yaml = _yaml()
    try:
        yaml.get_constructor_parser(text)  # `compose` would forget the line of an error
        root, builder = yaml.composer.get_single_node(), _Builder(yaml, name)
        values = None if root is None else builder.build(root, ())
    except MarkedYAMLError as error:
        raise ConfigError(_syntax_error(error, text, name)) from error
    except ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ConfigError(f"{name}:{line}: holds the control character {error.character!r}; remove it") from error
    except (ValueError, OverflowError, AssertionError) as error:  # `\U00110000` and `%YAML 1.N` go unchecked
        problem = "an escape or a number is out of range; put a text with backslashes in single quotes"
        raise ConfigError(f"{name}:{yaml.reader.line + 1}: is not valid YAML: {problem}") from error
    if builder.repeats:
        raise ConfigError("\n".join(builder.repeats.values()))
    return Document(values, builder.origins)


def to_yaml(values: Any) -> str:
    """YAML text that `parse_yaml` reads back to the same values."""
    _yaml().dump(values, text := io.StringIO())
    return text.getvalue()


def _yaml() -> YAML:
    yaml = YAML(typ="safe", pure=True)
    yaml.Representer, yaml.max_depth, yaml.width = _Representer, MAX_DEPTH, 120
    yaml.default_flow_style, yaml.sort_base_mapping_type_on_output = False, False  # type: ignore[assignment]
    return yaml


def _decode(content: bytes, path: Path) -> str:
    encoding = json.detect_encoding(content)  # YAML and JSON tell their encodings by the same first bytes
    try:
        return content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}:{line}: is not UTF-8 or UTF-16 text; save the file as UTF-8") from error


def _syntax_error(error: MarkedYAMLError, text: str, name: str) -> str:
    mark = error.problem_mark or error.context_mark
    line, rest = (mark.line + 1, text[mark.index :]) if mark else (1, "")
    problem = ", ".join(part for part in (error.context, error.problem) if part)
    if isinstance(error, MaxDepthExceededError):
        problem = f"it is nested more than {MAX_DEPTH} levels deep"
    elif rest.startswith("\t"):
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

    def __init__(self, yaml: YAML, name: str) -> None:
        self.constructor = yaml.constructor
        self.name = name
        self.origins: dict[KeyPath, str] = {(): name}
        self.repeats: dict[Node, str] = {}
        self.visits = 0

    def build(self, node: Node, path: KeyPath) -> Any:
        self._count(node, len(path))
        if isinstance(node, ScalarNode):
            return self._scalar(node, path)
        if node.tag not in (f"{_TAG}map", f"{_TAG}seq"):
            raise ConfigError(f"{self._where(node)}: has the tag {node.tag}; only plain tables and lists are read")
        if isinstance(node, SequenceNode):
            return [self._child(item, item, (*path, str(index))) for index, item in enumerate(node.value)]
        return {key: self._child(*nodes, (*path, key)) for key, nodes in self._entries(node, path, len(path)).items()}

    def _scalar(self, node: ScalarNode, path: KeyPath) -> Any:
        if node.tag in (f"{_TAG}timestamp", f"{_TAG}value"):  # a date, and `=`
            return node.value
        try:
            value = self.constructor.construct_object(node)
        except (ValueError, KeyError, AttributeError, IndexError) as error:  # a value that belies its `!!tag`
            raise ConfigError(f"{self._where(node)}: cannot read the value of {'.'.join(path)}") from error
        if type(value) in (int, float) and str(value) != node.value:
            value = _WrittenInt(value) if isinstance(value, int) else _WrittenFloat(value)
            value.spelling = node.value
        return value

    def _child(self, written_at: Node, node: Node, path: KeyPath) -> Any:
        self.origins[path] = self._where(written_at)
        return self.build(node, path)

    def _entries(self, node: Node, path: KeyPath, depth: int) -> dict[str, tuple[Node, Node]]:
        """A table's key and value nodes, with those that `<<` merges in."""
        if not isinstance(node, MappingNode):
            raise ConfigError(f"{self._where(node)}: `<<` merges tables only")
        merged: dict[str, tuple[Node, Node]] = {}
        own: dict[str, tuple[Node, Node]] = {}
        self._count(node, depth)
        for key, value in node.value:
            self._count(key, depth)
            if key.tag == f"{_TAG}merge":
                for source in value.value if isinstance(value, SequenceNode) else [value]:
                    merged = self._entries(source, path, depth + 1) | merged
            elif not isinstance(key, ScalarNode):
                raise ConfigError(f"{self._where(key)}: a key must be a plain name")
            elif found := _look_alike(key.value):
                raise ConfigError(f"{self._where(key)}: the key {key.value.strip()} {found}")
            elif key.value in own:
                name, first = ".".join((*path, key.value)), own[key.value][0].start_mark.line + 1
                self.repeats[key] = f"{self._where(key)}: {name} is repeated (first on line {first}); merge the two"
            else:
                own[key.value] = (key, value)
        return merged | own

    def _count(self, node: Node, depth: int) -> None:
        self.visits += 1
        if depth > MAX_DEPTH:
            raise ConfigError(f"{self._where(node)}: is nested more than {MAX_DEPTH} levels deep, or contains itself")
        if self.visits > MAX_VALUES:
            raise ConfigError(f"{self.name}: expands to more than {MAX_VALUES:,} values; check its aliases")

    def _where(self, node: Node) -> str:
        return f"{self.name}:{node.start_mark.line + 1}"
