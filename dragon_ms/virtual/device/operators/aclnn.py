"""The aclnn operators. `build.py` writes their C entry points from the kinds of their arguments."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from dragon_ms.virtual.device.faults import Fault
from dragon_ms.virtual.device.memory import DeviceMemory
from dragon_ms.virtual.device.operators.checks import (
    ALL,
    BOOL,
    BYTES,
    DOUBLE,
    FLOATS,
    INDICES,
    INTEGERS,
    NUMBERS,
    Types,
    check_axes,
    check_indices,
    check_type,
    store,
)
from dragon_ms.virtual.device.operators.mathematics import Array, axes_of, log_softmax, sigmoid
from dragon_ms.virtual.device.tensors import MOST_AXES, Tensor, acl_type, widened

_KEEP_DTYPE = 0  # cubeMathType
_FIXED_TYPES = {"index": INDICES, "mask": BOOL | {"uint8"}}
_READ, _WRITTEN = ("tensor", "tensors", "inout", *_FIXED_TYPES), ("out", "outs", "inout")


@dataclass(frozen=True)
class Operator:
    kinds: tuple[str, ...]
    """Of its C arguments. `function` gets all but `out` and `outs`, and returns those and the `inout`."""
    types: Types
    """Of each `tensor`, `tensors` and `inout`."""
    function: Callable[..., Any]
    axes: tuple[int, int]

    def tensors(self, arguments: list[Any]) -> tuple[list[Tensor], list[Tensor]]:
        """Those that it reads, and those that it writes."""

        def of(kinds: tuple[str, ...]) -> list[Tensor]:
            chosen = [(kind, value) for kind, value in zip(self.kinds, arguments, strict=True) if kind in kinds]
            groups = [value if kind in ("tensors", "outs") else [value] for kind, value in chosen]
            return [Tensor(*each) for group in groups for each in group if each]

        return of(_READ), of(_WRITTEN)

    def run(self, memory: DeviceMemory, arguments: list[Any]) -> None:
        given = zip(self.kinds, arguments, strict=True)
        if self.function is _product and len({tensor.type for tensor in self.tensors(arguments)[0]}) > 1:
            raise Fault("on the 910B its operands have one type")
        values = [self._value(kind, value, memory) for kind, value in given if kind not in ("out", "outs")]
        outputs = [tensor.view(memory) for tensor in self.tensors(arguments)[1]]
        store(self.function(*values), outputs, is_cast=bool({"dtype", "inout"} & set(self.kinds)))

    def _value(self, kind: str, value: Any, memory: DeviceMemory) -> Any:
        if value is None:
            return None
        if kind == "tensors":
            return [self._value("tensor", each, memory) for each in value]
        if kind == "scalar":
            return widened(np.frombuffer(bytes.fromhex(value[1]), acl_type(value[0]))).item()
        if kind not in _READ:
            return value
        array = Tensor(*value).view(memory)
        check_type(array, _FIXED_TYPES.get(kind, self.types))
        check_axes(array, *self.axes)
        return widened(array)


ACLNN: dict[str, Operator] = {}


def _add(
    name: str, kinds: str, types: Types, function: Callable[..., Any], axes: tuple[int, int] = (0, MOST_AXES)
) -> None:
    ACLNN[f"aclnn{name}"] = Operator(tuple(kinds.split()), types, function, axes)


def _on_floats(function: Callable[..., Array]) -> Callable[..., Array]:
    """Integers and booleans are taken as float32."""
    return lambda *xs: function(*(x.astype(np.float32) if np.ndim(x) and x.dtype.kind != "f" else x for x in xs))


def _product(left: Array, right: Array, cube_math: int) -> Array:
    if cube_math != _KEEP_DTYPE:
        raise Fault(f"cubeMathType {cube_math}, which lowers the precision of float32, is not written for this device")
    return left @ right


def _gather(x: Array, axis: int, indices: Array) -> Array:
    check_indices(indices, x.shape[axis])
    corner = tuple(slice(None if each == axis % x.ndim else size) for each, size in enumerate(indices.shape))
    return np.take_along_axis(x[corner], indices, axis)


def _scatter_add(x: Array, axis: int, indices: Array, updates: Array) -> Array:
    check_indices(indices, x.shape[axis])
    places, total = list(np.indices(indices.shape, sparse=True)), x.copy()
    places[axis] = indices
    np.add.at(total, tuple(places), updates[tuple(map(slice, indices.shape))])
    return total


def _repeat(x: Array, repeats: list[int]) -> Array:
    most = 4 if repeats and repeats[0] != 1 else 3
    if len(repeats) < x.ndim or sum(count != 1 for count in repeats) > most:
        raise Fault(f"on the 910B it takes a count for each axis and repeats at most {most}, so not {repeats}")
    return np.tile(x, repeats)


def _pad(x: Array, widths: list[int], value: float) -> Array:
    """Pairs of widths, from the last axis on."""
    pairs = [(0, 0)] * (x.ndim - len(widths) // 2) + list(zip(widths[::2], widths[1::2], strict=True))[::-1]
    return np.pad(x, pairs, constant_values=value)


# Element by element
_add("Abs", "tensor out", ALL, np.abs)
_add("Ceil", "tensor out", FLOATS | DOUBLE, np.ceil)
_add("Cos", "tensor out", ALL, _on_floats(np.cos))
_add("Exp", "tensor out", FLOATS | DOUBLE | BOOL | {"int64"}, _on_floats(np.exp))
_add("Expm1", "tensor out", FLOATS | BOOL | {"int64"}, _on_floats(np.expm1))
_add("Floor", "tensor out", NUMBERS, lambda x: np.floor(x) if x.dtype.kind == "f" else x)
_add("IsFinite", "tensor out", ALL, np.isfinite)
_add("Log", "tensor out", ALL, _on_floats(np.log))
_add("Log1p", "tensor out", ALL, _on_floats(np.log1p))
_add("LogicalNot", "tensor out", ALL, np.logical_not)
_add("Neg", "tensor out", FLOATS | DOUBLE | INDICES | {"int8"}, np.negative)
_add("Reciprocal", "tensor out", ALL, _on_floats(np.reciprocal))
_add("Relu", "tensor out", FLOATS | INDICES | BYTES, lambda x: np.maximum(x, 0))
_add("Round", "tensor out", FLOATS | DOUBLE | INDICES, np.rint)
_add("RoundDecimals", "tensor int out", FLOATS | DOUBLE | INDICES, np.round)
_add("Rsqrt", "tensor out", ALL, _on_floats(lambda x: 1 / np.sqrt(x)))
_add("Sigmoid", "tensor out", ALL, _on_floats(sigmoid))
_add("Sign", "tensor out", FLOATS | DOUBLE | INDICES, np.sign)
_add("Silu", "tensor out", FLOATS, lambda x: x * sigmoid(x))
_add("Sin", "tensor out", ALL, _on_floats(np.sin))
_add("Sqrt", "tensor out", ALL, _on_floats(np.sqrt))
_add("Tanh", "tensor out", ALL - DOUBLE, _on_floats(np.tanh))

_add("Add", "tensor tensor scalar out", ALL, lambda a, b, alpha: a + (b if alpha == 1 else alpha * b))
_add("Adds", "tensor scalar scalar out", ALL, lambda a, b, alpha: a + alpha * b)
_add("Div", "tensor tensor out", ALL, _on_floats(np.divide))
_add("Divs", "tensor scalar out", ALL, _on_floats(np.divide))
_add("FloorDivide", "tensor tensor out", ALL, np.floor_divide)
_add("Maximum", "tensor tensor out", ALL, np.maximum)
_add("Minimum", "tensor tensor out", ALL, np.minimum)
_add("Mul", "tensor tensor out", ALL, np.multiply)
_add("Muls", "tensor scalar out", ALL, np.multiply)
_add("PowTensorScalar", "tensor scalar out", ALL, np.power)
_add("PowTensorTensor", "tensor tensor out", ALL, np.power)
_add("RemainderTensorScalar", "tensor scalar out", FLOATS | DOUBLE | INDICES, np.mod)
_add("Sub", "tensor tensor scalar out", NUMBERS, lambda a, b, alpha: a - (b if alpha == 1 else alpha * b))
_add("Subs", "tensor scalar scalar out", NUMBERS, lambda a, b, alpha: a - alpha * b)
_add("BitwiseAndTensor", "tensor tensor out", INTEGERS | BOOL, np.bitwise_and)
_add("BitwiseOrTensor", "tensor tensor out", INTEGERS | BOOL, np.bitwise_or)
_add("BitwiseXorTensor", "tensor tensor out", INTEGERS | BOOL, np.bitwise_xor)
_add("LogicalAnd", "tensor tensor out", ALL, np.logical_and)
_add("LogicalOr", "tensor tensor out", ALL, np.logical_or)
_add("Clamp", "tensor scalar scalar out", NUMBERS, np.clip)
_add("ClampTensor", "tensor tensor tensor out", NUMBERS, np.clip)
_add("SWhere", "mask tensor tensor out", ALL, np.where)

_COMPARISONS: list[np.ufunc] = [np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal]
for _name, _compare in zip(("Eq", "Ne", "Lt", "Le", "Gt", "Ge"), _COMPARISONS, strict=True):
    _add(f"{_name}Tensor", "tensor tensor out", ALL, _compare)
    _add(f"{_name}Scalar", "tensor scalar out", ALL, _compare)

# Gradients, from the output's gradient and the input or the output
_add(
    "LogSoftmaxBackward",
    "tensor tensor int out",
    FLOATS,
    lambda d_y, y, axis: d_y - np.exp(y) * d_y.sum(axis, keepdims=True),
)
_add("SigmoidBackward", "tensor tensor out", FLOATS | DOUBLE, lambda d_y, y: d_y * y * (1 - y))
_add("SiluBackward", "tensor tensor out", FLOATS, lambda d_y, x: d_y * sigmoid(x) * (1 + x * (1 - sigmoid(x))))
_add(
    "SoftmaxBackward",
    "tensor tensor int out",
    FLOATS,
    lambda d_y, y, axis: y * (d_y - (d_y * y).sum(axis, keepdims=True)),
)
_add("TanhBackward", "tensor tensor out", FLOATS, lambda d_y, y: d_y * (1 - y * y))
_add(
    "ThresholdBackward",
    "tensor tensor scalar out",
    FLOATS | BYTES | {"int32"},
    lambda d_y, x, least: np.where(x <= least, 0, d_y),
)

# Products, which sum in float32
_add("BatchMatMul", "tensor tensor out int8", FLOATS, _product, axes=(3, 3))
_add("Matmul", "tensor tensor out int8", FLOATS, _product, axes=(1, 6))
_add("Mm", "tensor tensor out int8", FLOATS, _product, axes=(2, 2))

# Along axes
_add("All", "tensor ints bool out", ALL, lambda x, axes, keep: x.all(axes_of(axes), keepdims=keep))
_add("Amax", "tensor ints bool out", ALL, lambda x, axes, keep: x.max(axes_of(axes), keepdims=keep))
_add("Amin", "tensor ints bool out", ALL, lambda x, axes, keep: x.min(axes_of(axes), keepdims=keep))
_add("Any", "tensor ints bool out", ALL, lambda x, axes, keep: x.any(axes_of(axes), keepdims=keep))
_add("Cumsum", "tensor int dtype out", NUMBERS, lambda x, axis, _: x.cumsum(axis))
_add("LogSoftmax", "tensor int out", FLOATS | DOUBLE, log_softmax)
_add("Mean", "tensor ints bool dtype out", NUMBERS, lambda x, axes, keep, _: x.mean(axes_of(axes), keepdims=keep))
_add("ReduceSum", "tensor ints bool dtype out", ALL, lambda x, axes, keep, _: x.sum(axes_of(axes), keepdims=keep))
_add("Softmax", "tensor int out", FLOATS | DOUBLE, lambda x, axis: np.exp(log_softmax(x, axis)))

# Moving values
_add("Cast", "tensor dtype out", ALL | {"uint16", "uint32", "uint64"}, lambda x, _: x)
_add("Cat", "tensors int out", ALL, np.concatenate, axes=(1, MOST_AXES))
_add("ConstantPadNd", "tensor ints scalar out", ALL, _pad)
_add("Flip", "tensor ints out", ALL, lambda x, axes: np.flip(x, tuple(axes)))
_add("Gather", "tensor int index out", ALL, _gather)
_add("InplaceCopy", "inout tensor", ALL, lambda to, x: np.broadcast_to(x, to.shape))
_add("InplaceFillScalar", "inout scalar", ALL, lambda to, value: np.full(to.shape, value))
_add(
    "InplaceMaskedFillTensor",
    "inout mask tensor",
    FLOATS | INDICES | BOOL | {"int8"},
    lambda x, mask, value: np.where(mask, value, x),
)
_add("InplaceOne", "inout", ALL, np.ones_like)
_add("InplaceZero", "inout", ALL, np.zeros_like)
_add("Permute", "tensor ints out", ALL, np.transpose)
_add("Repeat", "tensor ints out", ALL, _repeat)
_add("ScatterAdd", "tensor int index tensor out", ALL, _scatter_add)
_add(
    "SplitTensor", "tensor int int outs", ALL, lambda x, size, axis: np.split(x, range(size, x.shape[axis], size), axis)
)
_add(
    "SplitWithSize",
    "tensor ints int outs",
    ALL,
    lambda x, sizes, axis: np.split(x, np.cumsum(sizes[:-1], dtype=int), axis),
)
_add("Stack", "tensors int out", ALL, np.stack, axes=(0, MOST_AXES - 1))
