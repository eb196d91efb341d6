"""Operations of the transfer engines, the cube and the vector unit. Each writes into one of its operands."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from dragon_ms.verify.ascend.hivm.buffers import Buffer, Fault, read_matrix, write_matrix
from dragon_ms.verify.ascend.hivm.syntax import Operation

TRANSFERS = {f"hivm.hir.{name}" for name in ("load", "store", "nd2nz", "fixpipe")}  # to or from global memory

_ROUNDINGS: dict[str | None, Callable[..., Any]] = {
    "rint": np.rint,
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "round": lambda values: np.trunc(values + np.copysign(0.5, values)),
}
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "vadd": operator.add,
    "vsub": operator.sub,
    "vmul": operator.mul,
    "vdiv": operator.truediv,
    "vmax": np.maximum,
    "vmin": np.minimum,
    "vexp": np.exp,
    "vln": np.log,
    "vabs": np.abs,
    "vrec": np.reciprocal,
    "vrelu": lambda values: np.maximum(values, 0),
    "vnot": np.invert,
    "vand": operator.and_,
    "vor": operator.or_,
    "vsel": np.where,
}


def _value(operand: Any) -> Any:
    return operand.read() if isinstance(operand, Buffer) else operand


def _refuse(op: Operation, *attributes: str) -> None:
    """An attribute that would change the meaning must not be passed over."""
    for attribute in attributes:
        if op.find(f"({attribute})"):
            raise NotImplementedError(f"{op.name} with {attribute}")


def _copy(op: Operation, source: Buffer, target: Buffer, *padding: Any) -> None:
    _refuse(op, "atomic", "init_out_buffer = true")
    if source.shape != target.shape:
        raise Fault(f"{op.name} copies {source.shape} to {target.shape}")
    target.write(source.read())


def _to_fractal(op: Operation, source: Buffer, target: Buffer) -> None:
    _refuse(op, "init_out_buffer = true")
    values = source.read()
    write_matrix(target, np.pad(values, ((0, 0), (0, -values.shape[1] % target.shape[3]))))


def _multiply(op: Operation, a: Buffer, b: Buffer, fresh: int, m: int, k: int, n: int, total: Buffer, *_: int) -> None:
    if any(op.integers("operandSegmentSizes")[8:]):
        raise NotImplementedError(f"{op.name} with a bias or a unit flag")
    if 0 in (m, k, n):  # the cube skips such a product, and so does not clear the total
        return
    left = read_matrix(a).T if op.find("(a_transpose)") else read_matrix(a)
    right = read_matrix(b).T if op.find("(b_transpose)") else read_matrix(b)
    product = left[:m, :k] @ right[:k, :n]
    if fresh:
        total.spoil()  # beyond m x n lies whatever an earlier product left, and no kernel may depend on it
    write_matrix(total, product if fresh else product + read_matrix(total)[:m, :n])


def _from_fractal(op: Operation, source: Buffer, target: Buffer) -> None:
    if op.word("dma_mode") != "nz2nd" or op.word("pre_relu_mode") not in (None, "NO_RELU", "NORMAL_RELU"):
        raise NotImplementedError(op.name + op.text)
    values = read_matrix(source)[: target.shape[0], : target.shape[1]]
    target.write(np.maximum(values, 0) if op.word("pre_relu_mode") == "NORMAL_RELU" else values)


def _finish(target: Buffer, values: Any, scratch: tuple[Buffer, ...]) -> None:
    """Scratch is spoilt last, so that a plan that overlaps it with anything live shows."""
    target.write(values)
    for buffer in scratch:
        buffer.spoil()


def _elementwise(function: Callable[..., Any], op: Operation, *operands: Any) -> None:
    _refuse(op, "transpose = array<i64:")
    inputs = op.integers("operandSegmentSizes")[0]
    if any(isinstance(operand, Buffer) and not operand.is_aligned for operand in operands):
        raise Fault(f"an operand of {op.name} does not start on a 32-byte border")
    _finish(operands[inputs], function(*map(_value, operands[:inputs])), operands[inputs + 1 :])


def _compare(op: Operation, *operands: Any) -> None:
    _elementwise(getattr(operator, str(op.word("compare_mode"))), op, *operands)


def _cast(op: Operation, source: Buffer, target: Buffer, *scratch: Buffer) -> None:
    mode, to_whole = op.word("round_mode"), target.dtype.kind == "i" or target.dtype == source.dtype
    if source.dtype.kind not in "ib" and to_whole:
        _elementwise(_ROUNDINGS[mode], op, source, target, *scratch)
    elif mode == "rint" or source.dtype.kind in "ib":
        _elementwise(lambda values: values.astype(target.dtype), op, source, target, *scratch)
    else:
        raise NotImplementedError(f"{op.name} from {source.dtype} to {target.dtype} by {mode}")


def _shift_right(op: Operation, *operands: Any) -> None:
    """With `round`, the hardware adds the last bit shifted out."""
    rounds = op.find("(round = true)") is not None
    _elementwise(lambda values, bits: (values >> bits) + rounds * ((values << 1 >> bits) & 1), op, *operands)


def _reduce(op: Operation, source: Buffer, target: Buffer, *scratch: Buffer) -> None:
    reductions: dict[str, Any] = {"sum": np.sum, "max": np.max, "min": np.min}
    reduction = reductions[str(op.word("reduce_op"))]
    _finish(target, reduction(source.read(), op.integers("reduce_dims"), keepdims=True), scratch)


def _arange(op: Operation, target: Buffer, first: int, *steps: int) -> None:
    target.write(first + sum(step * index for step, index in zip(steps, np.indices(target.shape), strict=True)))


def _deinterleave(op: Operation, source: Buffer, target: Buffer) -> None:
    channel = int(str(op.word("deinterleave_mode")).removeprefix("CHANNEL_"))
    target.write(source.read()[..., channel :: int(str(op.find(r"channel_num = (\d+)")))])


def _interleave(op: Operation, even: Buffer, odd: Buffer, target: Buffer, *scratch: Buffer) -> None:
    _finish(target, np.stack([even.read(), odd.read()], -1).reshape(target.shape), scratch)


def _transpose(op: Operation, source: Buffer, target: Buffer, *scratch: Buffer) -> None:
    _finish(target, source.read().transpose(op.integers("permutation")).copy(), scratch)


_BY_SHORT_NAME: dict[str, Callable[..., None]] = {
    **{name: functools.partial(_elementwise, function) for name, function in _ELEMENTWISE.items()},
    **dict.fromkeys(("load", "store", "copy"), _copy),
    "nd2nz": _to_fractal,
    "mmadL1": _multiply,
    "fixpipe": _from_fractal,
    "vbrc": lambda op, source, target, *scratch: _finish(target, _value(source), scratch),
    "vcmp": _compare,
    "vcast": _cast,
    "vshr": _shift_right,
    "vreduce": _reduce,
    "varange": _arange,
    "vdeinterleave": _deinterleave,
    "vinterleave": _interleave,
    "vtranspose": _transpose,
}
OPERATIONS = {f"hivm.hir.{name}": function for name, function in _BY_SHORT_NAME.items()}
