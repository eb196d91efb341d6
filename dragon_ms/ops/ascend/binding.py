"""Binds Triton kernels into graphs. On Ascend the binding launches them, and on CPU it drives the interpreter.

A form is a `Morph`, which the partitioner shards by its logical axes before it is expanded into the form's `launch`
method, on each rank's slices. Morph accepts no variable arguments, so each form spells its methods out.
"""

from __future__ import annotations

import functools
import importlib
import logging
import os
from collections.abc import Callable, Sequence
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from dragon_ms.errors import ConfigError
from dragon_ms.ops.ascend import toolchain
from dragon_ms.ops.ascend.calls import Call
from dragon_ms.ops.ascend.device import device_primitive, with_parameters
from dragon_ms.ops.ascend.runner import Array, Placeholder, Runner, Tracer, Unsupported, numpy_type
from dragon_ms.ops.axes import over
from dragon_ms.ops.backends import form_class
from dragon_ms.ops.form import Form
from dragon_ms.ops.form import no_gradients as no_gradients

logger = logging.getLogger(__name__)

Shape = Sequence[int]
LAUNCHER_VARIABLE = "DRAGON_PLAN_LAUNCHER"  # has a dry compile take the very primitive that a device gets


def on_device() -> bool:
    return ms.get_context("device_target") == "Ascend"


def _is_dry() -> bool:
    return "MS_SIMULATION_LEVEL" in os.environ


def for_device() -> bool:
    """Whether graphs get the device's types: also in a dry compile, as by `dragon plan`."""
    return on_device() or _is_dry()


def _has_launcher() -> bool:
    """A dry compile needs only shapes, and the launcher fills a host tensor for each input whenever it infers them."""
    return for_device() and (not _is_dry() or LAUNCHER_VARIABLE in os.environ)


def graph_type(dtype: str) -> Any:
    """The type that holds such values in a graph. Python operators on CPU take no bfloat16, so float32 stands in."""
    return ms.float32 if dtype == "bfloat16" and not for_device() else getattr(ms, dtype)


class Kernels(nn.Cell):
    """Calls `forward` or `backward` of an operator's `triton_kernels`, and returns a tuple.

    `operands` has a letter for each argument: c for the compute type, f for float32, i for int32, and - for one that
    is absent. Tensors are cast to those types.
    """

    def __init__(self, spec: Any, function: str, operands: str) -> None:
        super().__init__()
        names = {"c": spec.compute_dtype, "f": "float32", "i": "int32"}
        self.call = _Call(spec, function, [names.get(letter) for letter in operands])
        self.types = tuple(graph_type(name) for name in self.call.types)
        self.primitive = self.call.launched() if _has_launcher() else self.call.interpreted()

    def construct(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        results = self.primitive(*[ops.cast(tensors[index], self.types[index]) for index in range(len(tensors))])
        return results if isinstance(results, tuple) else (results,)


class _Call:
    def __init__(self, spec: Any, function: str, operands: list[str | None]) -> None:
        self.spec, self.name, self.operands = spec, f"{spec.operator}_{function}", operands
        self.function = getattr(importlib.import_module(f"dragon_ms.ops.{spec.operator}.triton_kernels"), function)
        self.types = [name for name in operands if name]
        self.results: tuple[Placeholder, ...] = ()

    def launches(self, run: Runner, *tensors: Array) -> tuple[Array, ...]:
        given = iter(tensors)
        try:
            results = self.function(run, self.spec, *(next(given) if name else None for name in self.operands))
        except Unsupported as reason:
            raise ConfigError(
                f"The Triton form of {self.spec.operator} cannot run this call: {reason}. "
                "Use a smaller batch, or set fused_kernels to false."
            ) from None
        return tuple(result for result in results if result is not None)

    def launched(self) -> Any:
        return device_primitive(self.name, self.launches, len(self.types))

    def interpreted(self) -> Any:
        from dragon_ms.ops.ascend.interpreter import Interpreter

        def call(*arrays: np.ndarray) -> Any:
            rounded = [
                np.ascontiguousarray(array, numpy_type(name)) for array, name in zip(arrays, self.types, strict=True)
            ]
            results = self.launches(Interpreter(), *rounded)
            return _unwrapped([each.astype(np.float32) if each.dtype.name == "bfloat16" else each for each in results])

        return ops.Custom(
            with_parameters(call, f"triton_{self.name}", len(self.types)), self._shapes, self._graph_types, "pyfunc"
        )

    def _shapes(self, *shapes: Shape) -> Any:
        self.results = self.launches(Tracer(), *map(Placeholder, map(tuple, shapes), self.types))
        return _unwrapped([list(result.shape) for result in self.results])

    def _graph_types(self, *_: Any) -> Any:
        """MindSpore asks for these just after the shapes."""
        return _unwrapped([graph_type(result.dtype) for result in self.results])


def _unwrapped(values: list[Any]) -> Any:
    return values[0] if len(values) == 1 else tuple(values)


def like(gradients: tuple[Tensor, ...], tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Each gradient in the type of its tensor."""
    return tuple([ops.cast(gradients[index], tensors[index].dtype) for index in range(len(tensors))])


def fused(
    launch: Callable[..., Any],
    gradient: Callable[..., Any],
    shapes: Callable[..., Any],
    types: Callable[..., Any],
    inputs: Sequence[str],
    outputs: Sequence[str],
) -> Any:
    """`launch` as one primitive with a gradient and logical axes. `shapes` sees whole shapes, and then a rank's."""
    primitive = ops.Morph(launch, shapes, types, bprop_fn=gradient).add_prim_attr("self_define_shard", True)
    return over(primitive, *inputs, out=tuple(outputs))


def _size_check(spec: Any) -> Callable[[int, int, bool], bool]:
    """Says, while a graph is built, whether a call of so many rows and tokens is too large for the kernels."""

    @functools.cache
    def declines_call(rows: int, length: int, carried: bool) -> bool:
        # The partitioner's graphs show whole shapes here, and are only ever called at those of their trial.
        if ms.get_auto_parallel_context("parallel_mode") == "semi_auto_parallel":
            return False
        if reason := Call(spec, rows, length, carried).unsupported():
            logger.warning("%s runs its plain form on %d x %d tokens: %s", spec.operator, rows, length, reason)
        return reason is not None

    return ops.constexpr(declines_call, reuse_result=False)


class TritonForm(Form):
    """It hands a call that is too large for a launch to `plain`."""

    takes_narrow_x = True

    def __init__(self, spec: Any) -> None:
        super().__init__(spec)
        plain = form_class(spec.operator, "plain")
        assert plain is not None
        self.plain, self.declines_call = plain(spec), _size_check(spec)

    @classmethod
    def declines(cls, spec: Any) -> str | None:
        missing = toolchain.launcher_missing() if on_device() else toolchain.interpreter_missing()
        return missing or toolchain.import_failure() or Call(spec, rows=1, length=1).unsupported()

    def one_float(self, *_: Any) -> Any:
        return ms.float32

    def two_floats(self, *_: Any) -> tuple[Any, Any]:
        return ms.float32, ms.float32
