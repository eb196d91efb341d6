"""Is imported as `triton`: the installed package, with a launcher that sends kernels to the virtual NPU.

Like triton-ascend's own, it takes device pointers, launches on MindSpore's current stream, and does not wait.
"""

import ctypes
import importlib.machinery
import importlib.util
import json
import os
import sys
from typing import Any

_MOST_PROGRAMS = 65535


def _load_installed() -> Any:
    own_folder = os.path.dirname(__file__)
    spec = importlib.machinery.PathFinder.find_spec("triton", [entry for entry in sys.path if entry != own_folder])
    assert spec is not None and spec.loader is not None
    triton = sys.modules["triton"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(triton)
    return triton


def _describe(index: int, value: Any) -> Any:
    if not hasattr(value, "data_ptr"):
        return value
    if not str(value.device).startswith("Ascend"):
        raise ValueError(f"Argument {index} of the kernel is a host pointer: its tensor is on {value.device}")
    return {"type": _jit.mangle_type(value), "shape": list(value.shape), "address": value.data_ptr()}


def _launch(kernel: Any, *arguments: Any, grid: tuple[int, ...], warmup: bool, **constants: Any) -> None:
    import mindspore as ms

    (programs,) = grid
    if programs > _MOST_PROGRAMS:
        raise RuntimeError(f"A launch holds at most {_MOST_PROGRAMS} programs, not {programs}")
    described = [_describe(index, value) for index, value in enumerate(arguments)]
    stream = ms.runtime.current_stream().stream_ptr()
    source = kernel.fn.__module__, kernel.fn.__name__
    request = json.dumps(["triton", stream, *source, programs, described, constants])
    if ctypes.CDLL("libascendcl.so").dragon_launch_kernel(request.encode()):
        raise RuntimeError("The virtual NPU's process has ended")


_jit = _load_installed().runtime.jit
_jit.JITFunction.run = _launch
