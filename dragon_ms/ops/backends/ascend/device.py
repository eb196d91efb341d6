"""Launches kernels on an NPU from a MindSpore graph.

It rests on `ops._ms_pyfunc`, a private decorator of MindSpore 2.9 that calls Python with device tensors at each launch.
`toolchain.launcher_missing` checks the versions before anything here is used.
"""

from __future__ import annotations

import inspect
import itertools
import os
from collections.abc import Callable
from typing import Any

import mindspore as ms
from mindspore import Tensor, mint, ops
from mindspore.common.initializer import Zero

from dragon_ms.ops.backends.ascend.runner import Array, Placeholder, Runner, Tracer, type_name

Launches = Callable[..., tuple[Array, ...]]  # (runner, *tensors) -> tensors

_serial = itertools.count()


class DeviceRunner:
    """A Runner on MindSpore's tensors."""

    def __init__(self) -> None:
        from triton.runtime.jit import type_canonicalisation_dict as triton_types

        os.environ.setdefault("TRITON_BACKEND", "mindspore")  # or Triton takes torch_npu wherever that is installed
        # MindSpore teaches Triton its type names only if it sees Triton while it is imported, which we prevent.
        triton_types.update(Float32="fp32", Float16="fp16", BFloat16="bf16", Int32="i32")

    def empty(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        return mint.empty(shape, dtype=getattr(ms, dtype))

    def launch(self, kernel: Any, programs: int, *args: Any, **constants: Any) -> None:
        # Never wait for the stream here: MindSpore then frees buffers that a Send on another stream has yet to read.
        kernel[(programs,)](*args, **constants)


def device_primitive(name: str, launches: Launches, inputs: int) -> Any:
    """A primitive that takes `inputs` tensors and returns a tuple."""
    runner: Runner = DeviceRunner()

    def call(*tensors: Tensor) -> tuple[Tensor, ...]:
        return launches(runner, *(_on_device(tensor).contiguous() for tensor in tensors))

    def infer(*tensors: Tensor) -> tuple[Tensor, ...]:
        results = launches(Tracer(), *(Placeholder(tuple(tensor.shape), type_name(tensor)) for tensor in tensors))
        # With an initializer a tensor takes no memory until it is read.
        return tuple(Tensor(shape=each.shape, dtype=getattr(ms, each.dtype), init=Zero()) for each in results)

    # The decorator registers an operator once for each name.
    return ops._ms_pyfunc(infer_func=infer)(_with_parameters(call, f"dragon_{name}_{next(_serial)}", inputs))


def _on_device(tensor: Tensor) -> Tensor:
    """A graph's constants arrive on the host, and Triton takes only device pointers."""
    return tensor if tensor.device.startswith("Ascend") else tensor.to("Ascend", non_blocking=True)


def _with_parameters(function: Callable[..., Any], name: str, count: int) -> Callable[..., Any]:
    """Makes a function of `*tensors` show `count` parameters, from which MindSpore learns an operator's inputs."""
    names = [f"input{index}" for index in range(count)]
    parameters = [inspect.Parameter(each, inspect.Parameter.POSITIONAL_OR_KEYWORD) for each in names]
    function.__name__, function.__dict__["__signature__"] = name, inspect.Signature(parameters)
    function.__annotations__ = dict.fromkeys(names, Tensor) | {"return": tuple[Tensor, ...]}
    return function
