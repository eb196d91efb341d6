"""One safetensors file.

The library reads them. Its writer needs every tensor in memory at once, scrambles strided arrays and does not sync,
so they are written here, in one pass that also gives the checksum.
"""

import json
import os
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from dragon_ms.checkpoint.tensors import Box, LazyTensor, TensorInfo
from dragon_ms.errors import CheckpointError
from dragon_ms.files.kinds import SAFETENSORS, kind_of

CODE_OF_DTYPE = {
    **{"bool": "BOOL", "bfloat16": "BF16", "float16": "F16", "float32": "F32", "float64": "F64"},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}
_DTYPE_OF_CODE = {code: dtype for dtype, code in CODE_OF_DTYPE.items()}
_ALIGNMENT = 8
_BLOCK_BYTES = 1 << 22


def write_tensors(path: Path, tensors: Mapping[str, LazyTensor], metadata: Mapping[str, str]) -> int:
    """Writes and syncs the file, and returns its CRC-32."""
    # The widest types go first, which keeps every tensor aligned.
    ordered = sorted(tensors.items(), key=lambda item: (-item[1].info.numpy_dtype.itemsize, item[0]))
    header: dict[str, Any] = {"__metadata__": dict(metadata)}
    end = 0
    for name, (info, _) in ordered:
        start, end = end, end + info.nbytes
        header[name] = {"dtype": CODE_OF_DTYPE[info.dtype], "shape": info.shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _ALIGNMENT)
    opening = len(text).to_bytes(8, "little") + text

    with path.open("wb") as file:
        file.write(opening)
        crc = zlib.crc32(opening)
        for name, tensor in ordered:
            content = raw_bytes(tensor.load())
            assert len(content) == tensor.info.nbytes, name
            file.write(content)
            crc = zlib.crc32(content, crc)
            del content  # before the next tensor is loaded
        file.flush()
        os.fsync(file.fileno())
    return crc


def raw_bytes(array: np.ndarray) -> memoryview:
    """The elements in row-major order, whatever the array's strides."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def checksum(path: Path) -> int:
    crc, block_bytes = 0, min(_BLOCK_BYTES, path.stat().st_size)  # a read reserves all that it asks for
    with path.open("rb") as file:
        while block := file.read(block_bytes):
            crc = zlib.crc32(block, crc)
    return crc


def open_tensors(path: Path) -> tuple[dict[str, LazyTensor], dict[str, str]]:
    """The file's tensors, not yet loaded, and its metadata."""
    tensors = {}
    with _opened(path) as file:
        for name in file.keys():  # noqa: SIM118 (not a dict)
            view = file.get_slice(name)
            if view.get_dtype() not in _DTYPE_OF_CODE:
                raise CheckpointError(f"{path} stores {name} as {view.get_dtype()}, a type that is not supported.")
            info = TensorInfo(tuple(view.get_shape()), _DTYPE_OF_CODE[view.get_dtype()])
            tensors[name] = LazyTensor(info, partial(read_box, path, name, info))
        return tensors, file.metadata() or {}


def read_box(path: Path, name: str, expected: TensorInfo, box: Box = ()) -> np.ndarray:
    """Reads a part of one tensor, and no more of the file."""
    with _opened(path) as file:
        view = file.get_slice(name)
        if TensorInfo(tuple(view.get_shape()), _DTYPE_OF_CODE.get(view.get_dtype(), "")) != expected:
            raise CheckpointError(f"{path} is damaged: its {name} is not the {expected.dtype} {list(expected.shape)}.")
        is_whole = all(cut == slice(0, length) for cut, length in zip(box, expected.shape, strict=False))
        return (file.get_tensor(name) if is_whole else view[box]).view(expected.numpy_dtype)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "np") as file:
            yield file
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror or error}") from error
    except SafetensorError as error:
        if (kind := kind_of(path)) not in (None, SAFETENSORS):
            raise CheckpointError(f"{path} is {kind}, and not {SAFETENSORS}.") from error
        raise CheckpointError(f"{path} is cut short, damaged or not a safetensors file ({error}).") from error
