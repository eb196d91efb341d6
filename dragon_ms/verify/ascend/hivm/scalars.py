"""Operations of the scalar unit: arithmetic on numbers, and the making of buffers from buffers."""

from __future__ import annotations

import ast
import functools
import math
import operator
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from dragon_ms.verify.ascend.hivm.buffers import ELEMENTS, Buffer, Fault, dense_strides, unwritten
from dragon_ms.verify.ascend.hivm.syntax import DYNAMIC, Operation


def _quotient(a: int, b: int) -> int:
    """Rounds towards zero."""
    if b == 0:
        raise Fault("division by zero")
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


_INTEGER: dict[str, Callable[..., Any]] = {
    "addi": operator.add,
    "subi": operator.sub,
    "muli": operator.mul,
    "divsi": _quotient,
    "remsi": lambda a, b: a - _quotient(a, b) * b,
    "andi": operator.and_,
    "ori": operator.or_,
    "xori": operator.xor,
    "shli": operator.lshift,
    "maxsi": max,
    "minsi": min,
    **dict.fromkeys(("index_cast", "trunci", "extsi", "extui"), int),
}
_FLOAT: dict[str, Callable[..., Any]] = {
    "addf": operator.add,
    "subf": operator.sub,
    "mulf": operator.mul,
    "divf": operator.truediv,
    "sitofp": float,
    "uitofp": float,
    "extf": float,
    "truncf": float,
}
_COMPARISONS = {
    "0": operator.eq,
    "1": operator.ne,
    "2": operator.lt,
    "3": operator.le,
    "4": operator.gt,
    "5": operator.ge,
}
# An affine map is read as Python, with `ceildiv` as @, which binds as tightly.
_AFFINE: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.MatMult: lambda a, b: -(-a // b),
}


def _integer(function: Callable[..., Any], op: Operation, *operands: int) -> int:
    """Wraps around as the result's type does, so that an index that overflows 32 bits goes wrong here too."""
    value = function(*operands)
    if op.result_type == "i1":
        return value & 1
    return (value + 2**31) % 2**32 - 2**31 if op.result_type == "i32" else value


def _float(function: Callable[..., Any], op: Operation, *operands: Any) -> Any:
    return ELEMENTS[op.result_type].type(function(*operands))


def constant(op: Operation) -> Any:
    literal = str(op.find(r"value = ([^\s}]+)"))
    if op.result_type in ("f32", "f16", "bf16"):
        dtype = ELEMENTS[op.result_type]
        if literal.startswith("0x"):
            return np.array(int(literal, 16), f"u{dtype.itemsize}").view(dtype)[()]
        return dtype.type(float(literal))
    return int(literal == "true") if op.result_type == "i1" else int(literal)


def _compare(op: Operation, a: int, b: int) -> int:
    predicate = op.find(r"predicate = (\d+)")
    if predicate not in _COMPARISONS:
        raise NotImplementedError(f"{op.name} with predicate {predicate}")
    return int(_COMPARISONS[predicate](a, b))


@functools.cache
def _affine_map(text: str) -> tuple[list[str], list[ast.expr]]:
    inputs, results = text.split(" -> ")
    source = results.replace("floordiv", "//").replace("ceildiv", "@").replace("mod", "%")
    body = ast.parse(source, mode="eval").body
    return re.findall(r"[ds]\d+", inputs), body.elts if isinstance(body, ast.Tuple) else [body]


def _evaluate(node: ast.expr, values: dict[str, int]) -> Any:
    if isinstance(node, ast.Name):
        return values[node.id]
    if isinstance(node, ast.BinOp):
        return _AFFINE[type(node.op)](_evaluate(node.left, values), _evaluate(node.right, values))
    if isinstance(node, ast.UnaryOp):
        return -_evaluate(node.operand, values)
    assert isinstance(node, ast.Constant)
    return node.value


def _affine(pick: Callable[..., int], op: Operation, *operands: int) -> int:
    names, results = _affine_map(str(op.find(r"affine_map<(.*? -> .*?)>")))
    values = dict(zip(names, operands, strict=True))
    return pick(_evaluate(result, values) for result in results)


def resolved(static: tuple[int, ...], dynamic: Iterator[int]) -> tuple[int, ...]:
    return tuple([next(dynamic) if size == DYNAMIC else size for size in static]) if DYNAMIC in static else static


def _slicing(op: Operation, operands: tuple[int, ...]) -> list[tuple[int, ...]]:
    dynamic = iter(operands)
    return [resolved(op.integers(key), dynamic) for key in ("static_offsets", "static_sizes", "static_strides")]


def _reinterpret(op: Operation, source: Buffer, *operands: int) -> Buffer:
    (offset,), shape, strides = _slicing(op, operands)
    return source._replace(offset=offset, shape=shape, strides=strides)


def _subview(op: Operation, source: Buffer, *operands: int) -> Buffer:
    starts, shape, steps = _slicing(op, operands)
    if min(shape) < 0:
        raise Fault(f"a slice has the shape {shape}")
    wanted = op.memref.shape
    kept: list[int] = []
    for axis, size in enumerate(op.integers("static_sizes")):  # the result's type may drop axes of size 1
        if len(kept) < len(wanted) and wanted[len(kept)] == size:
            kept.append(axis)
    return source._replace(
        offset=source.offset + sum(map(operator.mul, starts, source.strides)),
        shape=tuple(shape[axis] for axis in kept),
        strides=tuple(source.strides[axis] * steps[axis] for axis in kept),
    )


_literal = functools.cache(ast.literal_eval)


def _axis_groups(op: Operation) -> list[list[int]]:
    return _literal(str(op.find(r"reassociation = (\[[\[\]\d, ]*\])")))


def _collapse(op: Operation, source: Buffer) -> Buffer:
    shape, strides = [], []
    for group in _axis_groups(op):
        axes = [axis for axis in group if source.shape[axis] != 1] or group[-1:]
        sizes, step = [source.shape[axis] for axis in axes], source.strides[axes[-1]]
        if all(sizes) and [source.strides[axis] for axis in axes] != [step * each for each in dense_strides(sizes)]:
            raise Fault(f"axes of shape {source.shape} and strides {source.strides} are merged, but are not contiguous")
        shape.append(math.prod(sizes))
        strides.append(step)
    return source._replace(shape=tuple(shape), strides=tuple(strides))


def _expand(op: Operation, source: Buffer, *operands: int) -> Buffer:
    shape = resolved(op.integers("static_output_shape"), iter(operands))
    strides: list[int] = []
    for step, group in zip(source.strides, _axis_groups(op), strict=True):
        strides += [step * each for each in dense_strides([shape[axis] for axis in group])]
    return source._replace(shape=shape, strides=tuple(strides) or (1,) * len(shape))


def _view(op: Operation, source: Buffer, shift: int, *operands: int) -> Buffer:
    shape, address = resolved(op.memref.shape, iter(operands)), source.address + source.offset + shift
    return Buffer.at(source.memory, source.space, address, ELEMENTS[op.memref.element], shape)


def _unplanned(op: Operation) -> Buffer:
    """A buffer that the planner gave no address. Only miscompiled kernels have one."""
    dtype, shape = ELEMENTS[op.memref.element], op.memref.shape
    return Buffer.at(unwritten(math.prod(shape) * dtype.itemsize), op.memref.space, 0, dtype, shape)


def _element(source: Buffer, index: tuple[int, ...]) -> Buffer:
    return source._replace(
        offset=source.offset + sum(map(operator.mul, index, source.strides)), shape=(1,), strides=(1,)
    )


def _load(op: Operation, source: Buffer, *index: int) -> Any:
    value = _element(source, index).read()[0]
    return int(value) if source.dtype.kind in "ib" else value


OPERATIONS: dict[str, Callable[..., Any]] = {
    **{f"arith.{name}": functools.partial(_integer, function) for name, function in _INTEGER.items()},
    **{f"arith.{name}": functools.partial(_float, function) for name, function in _FLOAT.items()},
    "arith.constant": constant,
    "arith.cmpi": _compare,
    "arith.select": lambda op, condition, a, b: a if condition else b,
    "affine.apply": functools.partial(_affine, next),
    "affine.min": functools.partial(_affine, min),
    "affine.max": functools.partial(_affine, max),
    "memref.cast": lambda op, source: source,
    "memref.reinterpret_cast": _reinterpret,
    "memref.subview": _subview,
    "memref.collapse_shape": _collapse,
    "memref.expand_shape": _expand,
    "memref.view": _view,
    "memref.alloc": _unplanned,
    "memref.load": _load,
    "memref.store": lambda op, value, target, *index: _element(target, index).write(value),
}
