"""The operators that MindSpore launches by name, through aclopCompileAndExecute.

A function takes the inputs by position and the attributes by name, so one that it does not know is an error.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from dragon_ms.virtual.device.faults import Fault
from dragon_ms.virtual.device.operators.checks import (
    ALL,
    DOUBLE,
    FLOATS,
    INDICES,
    INTEGERS,
    NUMBERS,
    Types,
    check_indices,
    check_type,
    store,
)
from dragon_ms.virtual.device.operators.mathematics import Array, axes_of, sigmoid
from dragon_ms.virtual.device.tensors import widened


def run_aclop(name: str, inputs: list[Array], outputs: list[Array], attributes: dict[str, Any]) -> None:
    if name not in _OPERATORS:
        raise Fault(f"this aclop operator is not written for this device (attributes: {attributes})")
    kinds, types, function = _OPERATORS[name]
    data = list(outputs)
    for kind, array in zip(kinds.ljust(len(inputs), kinds[-1]), inputs, strict=True):
        check_type(array, {"d": types, "w": types, "i": INDICES}[kind])
        data += [array] * (kind == "d")
    if len({array.dtype for array in data}) > 1:
        raise Fault("on the 910B its data and its outputs have one type")
    own = {key: value for key, value in attributes.items() if not key.startswith("_")}  # the rest are its compiler's
    store(function(*map(widened, inputs), **own), outputs)


def _assign(variable: Array, value: Array, use_locking: bool = False, validate_shape: bool = False) -> Array:
    if variable.size != value.size:
        raise Fault("it does not broadcast")
    return value


def _cumsum(x: Array, axis: Array, exclusive: bool = False, reverse: bool = False) -> Array:
    ordered = np.moveaxis(x, axis.item(), 0)[:: -1 if reverse else 1]
    sums = ordered.cumsum(0)
    if exclusive:
        sums = np.concatenate([np.zeros_like(sums[:1]), sums[:-1]])
    return np.moveaxis(sums[:: -1 if reverse else 1], 0, axis.item())


def _floor_mod(x: Array, divisor: Array) -> Array:
    if np.broadcast(x, divisor).size > 1_000_000:
        raise Fault("the manual allows it at most 1,000,000 elements")
    return np.mod(x, divisor)


def _gather(x: Array, indices: Array, axis: Array, batch_dims: int = 0, negative_index_support: bool = False) -> Array:
    check_indices(indices, x.shape[axis.item()], negative_index_support)
    if batch_dims < 0 or x.shape[:batch_dims] != indices.shape[:batch_dims] or axis.item() % x.ndim < batch_dims:
        raise Fault(f"its inputs do not share {batch_dims} leading axes before the gathered one")
    rows = [np.take(x[at], indices[at], axis.item() % x.ndim - batch_dims) for at in np.ndindex(x.shape[:batch_dims])]
    return np.reshape(rows, x.shape[:batch_dims] + np.shape(rows[0]))


def _reduction(function: Callable[..., Array]) -> Callable[..., Array]:
    def reduce(x: Array, axes: Array, keep_dims: bool = False, noop_with_empty_axes: bool = True) -> Array:
        return x if noop_with_empty_axes and not axes.size else function(x, axes_of(axes), keepdims=keep_dims)

    return reduce


def _segment_sum(x: Array, segments: Array, count: Array) -> Array:
    """A negative segment is left out."""
    kept = segments >= 0
    check_indices(segments[kept], count.item())
    sums = np.zeros((count.item(), *x.shape[segments.ndim :]), x.dtype)
    np.add.at(sums, segments[kept], x[kept])
    return sums


def _window(
    begin: Array,
    end: Array,
    strides: Array,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> tuple[Any, ...]:
    """A StridedSlice as NumPy's index. Each mask has a bit for each axis."""

    def of(axis: int) -> Any:
        bit = 1 << axis
        if ellipsis_mask & bit or new_axis_mask & bit:
            return ... if ellipsis_mask & bit else None
        if shrink_axis_mask & bit:
            return begin[axis]
        return slice(None if begin_mask & bit else begin[axis], None if end_mask & bit else end[axis], strides[axis])

    return tuple(map(of, range(len(begin))))


def _strided_slice_gradient(shape: Array, begin: Array, end: Array, strides: Array, d_y: Array, **masks: int) -> Array:
    d_x = np.zeros(shape.tolist(), d_y.dtype)
    d_x[_window(begin, end, strides, **masks)] = d_y
    return d_x


# An input is d for data, of the outputs' type; w for data that may be narrower; i for indices. The last letter repeats.
_OPERATORS: dict[str, tuple[str, Types, Callable[..., Any]]] = {
    "AddN": ("d", NUMBERS, lambda *terms, N: sum(terms[1:], terms[0])),
    "Assign": ("d", ALL, _assign),
    # MindSpore drops the cast of a 16-bit gradient that it adds to a float32 sum.
    "AssignAdd": ("dw", NUMBERS, lambda total, value, **named: total + _assign(total, value, **named)),
    "BitwiseAnd": ("d", INTEGERS, np.bitwise_and),
    "Cumsum": ("di", NUMBERS, _cumsum),
    "Fill": ("id", ALL, lambda shape, value: np.full(shape.tolist(), value.item())),
    "FloorMod": ("d", FLOATS | DOUBLE | INDICES, _floor_mod),
    "GatherV2": ("di", ALL, _gather),
    "MulNoNan": ("d", FLOATS | {"int32"}, lambda a, b: np.where(b == 0, 0, a * b)),
    "Pack": ("d", ALL, lambda *parts, axis, N: np.stack(parts, axis)),
    "RealDiv": ("d", ALL, np.divide),
    "ReduceMean": ("di", NUMBERS, _reduction(np.mean)),
    "ReduceSum": ("di", NUMBERS, _reduction(np.sum)),
    "RsqrtGrad": ("d", FLOATS, lambda y, d_y: -0.5 * d_y * y**3),
    "Softplus": ("d", FLOATS, lambda x: np.logaddexp(x, 0)),
    "SoftplusGrad": ("d", FLOATS, lambda d_y, x: d_y * sigmoid(x)),
    "Split": ("id", ALL, lambda axis, x, num_split: np.split(x, num_split, axis.item())),
    "SqrtGrad": ("d", FLOATS, lambda y, d_y: 0.5 * d_y / y),
    "StridedSlice": ("di", NUMBERS, lambda x, *bounds, **masks: x[_window(*bounds, **masks)]),
    "StridedSliceGrad": ("iiiid", NUMBERS, _strided_slice_gradient),
    "TensorMove": ("d", ALL, lambda x: x),
    "Unpack": ("d", NUMBERS, lambda x, axis, num: list(np.moveaxis(x, axis, 0))),
    "UnsortedSegmentSum": ("di", NUMBERS, _segment_sum),
}
