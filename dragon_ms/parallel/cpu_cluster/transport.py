"""Python's end of `csrc/transport.cc`. It carries the CPU ranks' collectives, and the virtual NPUs' HCCL."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

import numpy as np

from dragon_ms.parallel.cpu_cluster import build
from dragon_ms.parallel.cpu_cluster.sockets import ClusterError, connect_ranks

_HOST_GROUP = "host_world_group"


class Transport:
    """This rank's connections. With `strict`, a send returns only once its receive has run."""

    def __init__(
        self,
        job: str,
        rank: int,
        size: int,
        timeout: float,
        strict: bool,
        join_timeout: float,
        timeout_variable: str = "DRAGON_CLUSTER_TIMEOUT",
    ) -> None:
        self._library = library = ctypes.CDLL(str(build.transport_library()), ctypes.RTLD_GLOBAL)
        library.cluster_open.restype, library.cluster_failure.restype = ctypes.c_void_p, ctypes.c_char_p
        peers = connect_ranks(job, rank, size, join_timeout)
        sockets = (ctypes.c_int * size)(*(peers[peer].detach() if peer != rank else -1 for peer in range(size)))
        patience = ctypes.c_double(timeout), timeout_variable.encode()
        self._mesh = ctypes.c_void_p(library.cluster_open(rank, size, sockets, *patience, ctypes.c_bool(strict)))

    def close(self) -> None:
        """Hangs up, which ends any rank that still waits for this one."""
        self._library.cluster_close(self._mesh)

    def failure(self) -> ClusterError | None:
        """The first exchange that went wrong, in a graph or on the host."""
        reason = self._library.cluster_failure(self._mesh).decode()
        return ClusterError(f"{reason[0].upper()}{reason[1:]}.") if reason else None

    def create_group(self, name: str, ranks: Sequence[int]) -> str:
        self._library.cluster_create_group(self._mesh, name.encode(), len(ranks), (ctypes.c_uint * len(ranks))(*ranks))
        return name

    def find_group(self, name: str) -> tuple[int, int]:
        """This rank's index in the group, and the group's size."""
        index, size = ctypes.c_uint(), ctypes.c_uint()
        self._call("cluster_find_group", name.encode(), ctypes.byref(index), ctypes.byref(size))
        return index.value, size.value

    def all_gather(self, part: np.ndarray) -> np.ndarray:
        return self.gather_in(_HOST_GROUP, part)

    def gather_in(self, group: str, part: np.ndarray) -> np.ndarray:
        part = np.ascontiguousarray(part)
        whole = np.empty((self.find_group(group)[1], *part.shape), part.dtype)
        self._call("cluster_all_gather", group.encode(), part.ctypes, whole.ctypes, ctypes.c_size_t(part.nbytes))
        return whole

    def send(self, to: int, message: bytes, group: str = _HOST_GROUP) -> None:
        self._call("cluster_send", group.encode(), to, message, ctypes.c_size_t(len(message)))

    def receive(self, sender: int, length: int, group: str = _HOST_GROUP) -> bytes:
        message = ctypes.create_string_buffer(length)
        self._call("cluster_receive", group.encode(), sender, message, ctypes.c_size_t(length))
        return message.raw

    def _call(self, name: str, *arguments: object) -> None:
        function = getattr(self._library, name)
        function.restype = ctypes.c_bool
        if not function(self._mesh, *arguments):
            raise self.failure() or AssertionError(name)
