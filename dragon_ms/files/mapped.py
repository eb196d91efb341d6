"""Memory maps that hold no file open.

Python's `mmap` keeps a descriptor for each map, and a corpus needs five maps or more. A blend of a few hundred would
pass the usual limit of 1,024 open files.
"""

import ctypes
import mmap
import os
import weakref
from pathlib import Path

import numpy as np

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
_libc.mmap.restype = ctypes.c_void_p
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_MAP_FAILED = ctypes.c_void_p(-1).value


def map_bytes(path: Path) -> memoryview:
    """A file's contents, read-only. They stay mapped while anything refers to them."""
    with path.open("rb") as file:
        if not (size := os.fstat(file.fileno()).st_size):
            return memoryview(b"")
        address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
        if address == _MAP_FAILED:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(path))
    contents = (ctypes.c_char * size).from_address(address)
    weakref.finalize(contents, _libc.munmap, address, size).atexit = False  # a thread may still be reading at exit
    return memoryview(contents).cast("B").toreadonly()


def map_array(path: Path) -> np.ndarray:
    """The array in an `.npy` file."""
    layout = np.load(path, mmap_mode="r")
    return np.frombuffer(map_bytes(path), layout.dtype, layout.size, layout.offset).reshape(layout.shape)
