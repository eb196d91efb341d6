"""Standard streams that are closed, full or no longer read lose lines of the log, and never the run."""

import io
import os
import select
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Literal


def open_closed_streams() -> None:
    """Otherwise the next file to be opened would get the stream's number, and with it whatever a library prints."""
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        try:
            os.fstat(descriptor)
        except OSError:
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)  # it gets the lowest free number
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "r+", encoding="utf-8"))  # noqa: SIM115


@contextmanager
def lossy(name: Literal["stdout", "stderr"]) -> Iterator[None]:
    """Makes a stream drop what it cannot write. One that the caller has replaced, as a notebook does, is left alone."""
    stream = getattr(sys, name)
    if stream is None or stream is not getattr(sys, f"__{name}__"):
        yield
        return
    with suppress(OSError):
        stream.flush()
    file = _LossyFile(stream.fileno(), "w", closefd=False)
    setattr(sys, name, io.TextIOWrapper(file, stream.encoding, "backslashreplace", write_through=True))
    try:
        yield
    finally:
        setattr(sys, name, stream)


class _LossyFile(io.FileIO):
    def write(self, data: Any, /) -> int:
        rest = memoryview(data)
        with suppress(OSError):
            while rest:
                select.select([], [self], [])  # another process may have made the pipe non-blocking
                rest = rest[super().write(rest) or 0 :]
        return len(data)
