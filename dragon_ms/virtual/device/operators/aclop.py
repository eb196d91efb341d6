"""The operators that MindSpore launches by name, through aclopCompileAndExecute.

A function takes the inputs by position and the attributes by name. The types are those of the first input.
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
)
from dragon_ms.virtual.device.operators.mathematics import Array, axes_of, sigmoid
from dragon_ms.virtual.device.tensors import widened


def run_aclop(name: str, inputs: list[Array | None], attributes: dict[str, Any]) -> Any:
    if name not in _OPERATORS:
        raise Fault(f"this aclop operator is not written for this device (attributes: {attributes})")
    types, function = _OPERATORS[name]
    assert inputs[0] is not None
    check_type(inputs[0], types)
    own = {
        key: value for key, value in attributes.items() if not key.startswith("_")
    }  # the others are for its compiler
    return function(*(None if array is None else widened(array) for array in inputs), **own)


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


def _gather(
    x: Array, indices: Array, axis: Array, batch_dims: int = 0, negative_index_support: bool = False, **_: Any
) -> Array:
    if batch_dims:
        raise Fault("batch_dims is not written for this device")
    check_indices(indices, x.shape[axis.item()], negative_index_support)
    return np.take(x, indices, axis.item())


def _reduction(function: Callable[..., Array]) -> Callable[..., Array]:
    def reduce(x: Array, axes: Array, keep_dims: bool = False, noop_with_empty_axes: bool = True) -> Array:
        return x if noop_with_empty_axes and not axes.size else function(x, axes_of(axes), keepdims=keep_dims)

    return reduce


def _segment_sum(x: Array, segments: Array, count: Array, **_: Any) -> Array:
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


_OPERATORS: dict[str, tuple[Types, Callable[..., Any]]] = {
    "AddN": (NUMBERS, lambda *terms, N: sum(terms[1:], terms[0])),
    "Assign": (ALL, lambda _, value, **__: value),
    "AssignAdd": (NUMBERS, lambda total, value, **_: total + value),
    "BitwiseAnd": (INTEGERS, np.bitwise_and),
    "Cumsum": (NUMBERS, _cumsum),
    "Fill": (INDICES, lambda shape, value: np.full(shape.tolist(), value.item())),
    "FloorMod": (FLOATS | DOUBLE | INDICES, _floor_mod),
    "GatherV2": (ALL, _gather),
    "MulNoNan": (FLOATS | {"int32"}, lambda a, b: np.where(b == 0, 0, a * b)),
    "Pack": (ALL, lambda *parts, axis, N: np.stack(parts, axis)),
    "RealDiv": (ALL, np.divide),
    "ReduceMean": (NUMBERS, _reduction(np.mean)),
    "ReduceSum": (NUMBERS, _reduction(np.sum)),
    "RsqrtGrad": (FLOATS, lambda y, d_y: -0.5 * d_y * y**3),
    "Softplus": (FLOATS, lambda x: np.logaddexp(x, 0)),
    "SoftplusGrad": (FLOATS, lambda d_y, x: d_y * sigmoid(x)),
    "Split": (INDICES, lambda axis, x, num_split: np.split(x, num_split, axis.item())),
    "SqrtGrad": (FLOATS, lambda y, d_y: 0.5 * d_y / y),
    "StridedSlice": (NUMBERS, lambda x, *bounds, **masks: x[_window(*bounds, **masks)]),
    "StridedSliceGrad": (INDICES, _strided_slice_gradient),
    "TensorMove": (ALL, lambda x: x),
    "Unpack": (NUMBERS, lambda x, axis, num: list(np.moveaxis(x, axis, 0))),
    "UnsortedSegmentSum": (NUMBERS, _segment_sum),
}
