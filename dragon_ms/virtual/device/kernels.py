"""Runs a Triton kernel on device memory, in the strict interpreter."""

import importlib
import math
from typing import Any

import numpy as np

from dragon_ms.virtual.device.faults import Fault
from dragon_ms.virtual.device.memory import DeviceMemory
from dragon_ms.virtual.device.tensors import BFLOAT16

POINTERS: dict[str, np.dtype] = {
    "*fp32": np.dtype("float32"),
    "*fp16": np.dtype("float16"),
    "*bf16": BFLOAT16,
    "*i32": np.dtype("int32"),
}


def run_kernel(
    memory: DeviceMemory, module: str, name: str, programs: int, arguments: list[Any], constants: dict[str, Any]
) -> None:
    """An argument is a number, None, or a tensor's type, shape and address."""
    from dragon_ms.verify.ascend.interpreter import Interpreter

    def view(type: str, shape: list[int], address: int) -> np.ndarray:
        if type not in POINTERS:
            raise Fault(f"kernels on {type} are not written for this device")
        return memory.bytes_at(address, math.prod(shape) * POINTERS[type].itemsize).view(POINTERS[type]).reshape(shape)

    values = [view(**each) if isinstance(each, dict) else each for each in arguments]
    Interpreter().launch(getattr(importlib.import_module(module), name), programs, *values, **constants)
