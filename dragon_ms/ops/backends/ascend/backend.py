"""The Ascend backend: Triton kernels, bound into graphs.

An implementation is a `Morph`, which the partitioner shards by its logical axes before it is expanded into the `launch`
method, on each rank's slices. Morph accepts no variable arguments, so each implementation spells its methods out.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import mindspore as ms
from mindspore import Tensor, nn, ops

from dragon_ms.errors import ConfigError
from dragon_ms.ops.backends import Autotuning, Backend
from dragon_ms.ops.backends.ascend import toolchain
from dragon_ms.ops.backends.ascend.autotune import Autotuner
from dragon_ms.ops.backends.ascend.calls import Call
from dragon_ms.ops.backends.ascend.device import device_primitive
from dragon_ms.ops.backends.ascend.runner import Array, Runner, Unsupported
from dragon_ms.ops.core.axes import over
from dragon_ms.ops.core.implementation import Implementation
from dragon_ms.ops.core.spec import OperatorSpec

logger = logging.getLogger(__name__)

Shape = Sequence[int]


class AscendBackend(Backend):
    """Its x is dense and in the compute type, so kernels and plain operators mix: each reader casts it as it needs."""

    name = "triton"

    def __init__(self, device: str, fused_kernels: bool | str, autotuning: Autotuning) -> None:
        super().__init__(device, fused_kernels, autotuning)
        # A trial's process must find this one's device, which under msrun follows from the rank.
        context = autotuning.context.replace(**{key: ms.get_context(key) for key in ("device_target", "device_id")})
        by_speed = autotuning.by_speed and fused_kernels is not True
        self._autotuner = Autotuner(replace(autotuning, context=context, by_speed=by_speed))

    def declines(self, spec: OperatorSpec, own_reason: str | None) -> str | None:
        if self.autotuning.enabled:
            return self._autotuner.declines(spec, own_reason)
        return own_reason or Call.at(spec, self.autotuning.shape).unsupported()

    def trials(self) -> list[dict[str, Any]]:
        return self._autotuner.trials()


class Kernels(nn.Cell):
    """Calls `forward` or `backward` of an operator's `ascend_kernels`, and returns a tuple.

    `operands` has a letter for each argument: c for the compute type, f for float32, i for int32, and - for one that
    is absent. Tensors are cast to those types.
    """

    def __init__(self, spec: Any, function: str, operands: str) -> None:
        super().__init__()
        names = {"c": spec.compute_dtype, "f": "float32", "i": "int32"}
        call = _Call(spec, function, [names.get(letter) for letter in operands])
        self.types = tuple(getattr(ms, name) for name in call.operands if name)
        self.primitive = device_primitive(f"{spec.operator}_{function}", call.launches, len(self.types))

    def construct(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        results = self.primitive(*[ops.cast(tensors[index], self.types[index]) for index in range(len(tensors))])
        return results if isinstance(results, tuple) else (results,)


class _Call:
    def __init__(self, spec: Any, function: str, operands: list[str | None]) -> None:
        self.spec, self.operands = spec, operands
        self.function = getattr(spec.module("ascend_kernels"), function)

    def launches(self, run: Runner, *tensors: Array) -> tuple[Array, ...]:
        given = iter(tensors)
        try:
            results = self.function(run, self.spec, *(next(given) if name else None for name in self.operands))
        except Unsupported as reason:
            raise ConfigError(
                f"The Triton kernels of {self.spec.operator} cannot run this call: {reason}. "
                "Use a smaller batch, or set fused_kernels to false."
            ) from None
        return tuple(result for result in results if result is not None)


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


def _size_check(spec: Any, fallbacks: set[str]) -> Callable[[int, int, bool], bool]:
    """Says, while a graph is built, whether a call of so many rows and tokens is too large for the kernels."""

    @functools.cache
    def declines_call(rows: int, length: int, carried: bool) -> bool:
        # The partitioner's graphs show whole shapes here, and are only ever called at those of their trial.
        if ms.get_auto_parallel_context("parallel_mode") == "semi_auto_parallel":
            return False
        if reason := Call(spec, rows, length, carried).unsupported():
            logger.warning("%s runs in plain operators on %d x %d tokens: %s", spec.operator, rows, length, reason)
            fallbacks.add(reason)
        return reason is not None

    return ops.constexpr(declines_call, reuse_result=False)


class TritonImplementation(Implementation):
    """It hands a call that is too large for a launch to `plain`."""

    def __init__(self, spec: Any) -> None:
        super().__init__(spec)
        self.plain, self.declines_call = spec.implementation("plain")(spec), _size_check(spec, self.fallbacks)

    @classmethod
    def declines(cls, spec: Any) -> str | None:
        return toolchain.launcher_missing() or toolchain.import_failure() or Call(spec, rows=1, length=1).unsupported()

    def one_float(self, *_: Any) -> Any:
        return ms.float32

    def two_floats(self, *_: Any) -> tuple[Any, Any]:
        return ms.float32, ms.float32
