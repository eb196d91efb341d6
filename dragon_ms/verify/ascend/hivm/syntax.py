"""Reads MLIR's generic form into nested operations."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

DYNAMIC = -(2**63)  # stands in a list of sizes for one that an operand gives

_OPERATION = re.compile(r'(?:(%\w+)(?::(\d+))? = )?"([\w.]+)"\(([^)]*)\)(.*)')
_MEMREF = re.compile(r"memref<((?:[\d?]+x)*)(\w+).*?address_space<(\w+)>")


@functools.cache
def _integers(listed: str | None) -> tuple[int, ...]:
    return tuple(map(int, listed.split(","))) if listed else ()


@dataclass
class Block:
    arguments: list[str] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)

    def walk(self) -> Iterator[Operation]:
        for operation in self.operations:
            yield operation
            for block in operation.blocks:
                yield from block.walk()


@dataclass(frozen=True)
class MemRefType:
    shape: tuple[int, ...]
    element: str
    space: str


@dataclass(eq=False)
class Operation:
    name: str
    results: list[str]
    operands: list[str]
    text: str  # attributes and types, as printed
    blocks: list[Block] = field(default_factory=list)
    _found: dict[str, str | None] = field(default_factory=dict, repr=False)

    def find(self, pattern: str) -> str | None:
        """The first group of the pattern's first match in the text."""
        if pattern not in self._found:
            match = re.search(pattern, self.text)
            self._found[pattern] = match[1] if match else None
        return self._found[pattern]

    def word(self, key: str) -> str | None:
        """An enumeration's value: `round_mode<floor>` has the word 'floor'."""
        return self.find(key + r"<(\w+)>")

    def integers(self, key: str) -> tuple[int, ...]:
        return _integers(self.find(key + r" = array<i\d+:([^>]*)>"))

    @functools.cached_property
    def result_type(self) -> str:
        return self.text.rsplit("-> ", 1)[1].strip()

    @functools.cached_property
    def memref(self) -> MemRefType:
        match = _MEMREF.match(self.result_type)
        if match is None:
            raise ValueError(f"{self.name} gives {self.result_type}, which is no buffer")
        shape = tuple(DYNAMIC if size == "?" else int(size) for size in match[1].split("x")[:-1])
        return MemRefType(shape, match[2], match[3])


@dataclass
class Module:
    functions: dict[str, Operation]

    @property
    def entries(self) -> dict[str, Block]:
        """What runs on the device: one function, or a cube's and a vector unit's, ending in _aic and _aiv."""
        return {name: function.blocks[0] for name, function in self.functions.items() if "hacc.entry" in function.text}

    @property
    def workspace_bytes(self) -> int:
        """The global memory through which one program's cube and vector units pass tiles."""
        for name, function in self.functions.items():
            if name.endswith("infer_workspace_shape_function"):
                return int(function.blocks[0].operations[0].find(r"value = (\d+)") or 0)
        return 0


def parse(text: str) -> Module:
    """Reads the first module in `text`."""
    top = Block()
    open_operations: list[Operation] = []
    for line in map(str.strip, text.splitlines()):
        block = open_operations[-1].blocks[-1] if open_operations else top
        if match := _OPERATION.match(line):
            results = [f"{match[1]}#{i}" for i in range(int(match[2]))] if match[2] else [match[1]] * bool(match[1])
            block.operations.append(Operation(match[3], results, re.findall(r"%[\w#]+", match[4]), match[5]))
            if line.endswith("({"):
                open_operations.append(block.operations[-1])
                open_operations[-1].blocks.append(Block())
        elif line.startswith("^bb"):
            block.arguments = re.findall(r"%\w+", line)
        elif line == "}, {":
            open_operations[-1].blocks.append(Block())
        elif line.startswith("})"):
            open_operations.pop().text += line
            if not open_operations:
                break
    if not top.operations or open_operations:
        raise ValueError("the text holds no whole MLIR module in generic form")
    functions = top.operations[0].blocks[0].operations
    return Module({str(function.find(r'sym_name = "(\w+)"')): function for function in functions})
