"""Calls the data path's C++ loops. Each has a Python twin for installations without the native library."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from dragon_ms.native import load_library

_Address = ctypes.c_char * 0  # several times quicker to make than an array's own `ctypes`


@functools.cache
def native_function(name: str) -> Callable[..., int] | None:
    """The function, if it is built. It takes writable, contiguous arrays as addresses, and integers as int64."""
    function = getattr(load_library(), name, None)
    return function and (lambda *values: function(*map(_as_argument, values)))


def _as_argument(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return _Address.from_buffer(value)  # type: ignore[arg-type]
    return ctypes.c_int64(int(value)) if isinstance(value, (int, np.integer)) else value
