"""Device memory. The host knows it only by addresses, and whatever has not been written is NaN."""

import bisect
import ctypes
import fcntl
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dragon_ms.virtual.device.faults import Fault, OutOfMemory

_PAGE = 2 << 20  # the least that can be mapped
_TILE = 8 * _PAGE
_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000

_mmap = ctypes.CDLL(None, use_errno=True).mmap
_mmap.restype, _mmap.argtypes = ctypes.c_ssize_t, [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]


class Ledger:
    """How much of a device its processes hold. Each locks a file of that size, which takes no disk."""

    def __init__(self, prefix: str, device: int, total: int) -> None:
        self.total, self._path = total, Path(f"{prefix}.{device}.{os.getpid()}")
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._folder = os.open(self._path.parent, os.O_RDONLY)
        self._taken: dict[int, int] = {}
        self._held = 0
        with self._alone():
            self._file = os.open(self._path, os.O_CREAT | os.O_WRONLY, 0o600)
            fcntl.flock(self._file, fcntl.LOCK_EX)

    def free(self) -> int:
        with self._alone():
            return self._free()

    def take(self, handle: int, size: int) -> None:
        with self._alone():
            if size > (free := self._free()):
                raise OutOfMemory(f"out of memory: {size:,} bytes were asked for, and {free:,} are free")
            self._taken[handle] = size
            self._change(size)

    def give_back(self, handle: int) -> None:
        self._change(-self._taken.pop(handle, 0))

    def close(self) -> None:
        with self._alone():
            self._path.unlink(missing_ok=True)

    @contextmanager
    def _alone(self) -> Iterator[None]:
        fcntl.flock(self._folder, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(self._folder, fcntl.LOCK_UN)

    def _free(self) -> int:
        """A file that nobody locks is a killed process's, and goes."""
        held = 0
        for path in self._path.parent.iterdir():
            with path.open("ab") as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    path.unlink()
                except BlockingIOError:
                    held += file.tell() if path.stem == self._path.stem else 0
        return max(self.total - held, 0)

    def _change(self, size: int) -> None:
        self._held += size
        os.ftruncate(self._file, self._held)


@dataclass
class _Range:
    start: int
    content: np.ndarray  # of bytes
    is_mapped: bytearray  # by page


class DeviceMemory:
    def __init__(self) -> None:
        self._ranges: list[_Range] = []  # in the order of their starts
        self._mapped: dict[int, int] = {}
        # All-one bits are NaN in every float type. Private mappings of this file cost nothing until they are written.
        self._blank = os.memfd_create("blank")
        os.write(self._blank, b"\xff" * _TILE)

    def reserve(self, address: int, size: int) -> None:
        pages = -(-size // _PAGE)
        space = mmap.mmap(-1, pages * _PAGE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
        reserved = _Range(address, np.frombuffer(space, np.uint8, size), bytearray(pages))
        self._ranges = sorted([*self._ranges, reserved], key=lambda each: each.start)

    def release(self, address: int) -> None:
        self._ranges = [each for each in self._ranges if each.start != address]

    def map(self, address: int, size: int) -> None:
        self._mapped[address] = size
        self._renew(address, size, is_mapped=True)

    def unmap(self, address: int) -> None:
        self._renew(address, self._mapped.pop(address), is_mapped=False)

    def bytes_at(self, address: int, size: int) -> np.ndarray:
        """A view that can be written."""
        if size == 0:
            return np.empty(0, np.uint8)
        within = self._range_of(address)
        first = address - within.start
        if first + size > len(within.content) or 0 in within.is_mapped[first // _PAGE : -(-(first + size) // _PAGE)]:
            raise Fault(f"the {size:,} bytes at {address:#x} are not all in allocated memory")
        return within.content[first : first + size]

    def _range_of(self, address: int) -> _Range:
        ranges = self._ranges  # streams read it while the host's requests replace it
        index = bisect.bisect(ranges, address, key=lambda each: each.start) - 1
        if index < 0 or address >= ranges[index].start + len(ranges[index].content):
            raise Fault(f"{address:#x} is a host pointer, not device memory")
        return ranges[index]

    def _renew(self, address: int, size: int, is_mapped: bool) -> None:
        within, pages = self._range_of(address), -(-size // _PAGE)
        first = address - within.start
        access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED | _MAP_NORESERVE
        for done in range(0, pages * _PAGE, _TILE):
            at, length = within.content.ctypes.data + first + done, min(_TILE, pages * _PAGE - done)
            if _mmap(at, length, access, flags, self._blank, 0) == -1:
                raise Fault(f"the host cannot map the device's memory: {os.strerror(ctypes.get_errno())}")
        within.is_mapped[first // _PAGE : first // _PAGE + pages] = bytes([is_mapped]) * pages
