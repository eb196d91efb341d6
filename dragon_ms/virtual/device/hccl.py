"""HCCL between the devices' processes, over the CPU ranks' transport. A call blocks its stream until its peers come."""

import os
from functools import reduce
from typing import NamedTuple

import numpy as np

from dragon_ms.virtual.device.faults import Fault
from dragon_ms.virtual.device.memory import DeviceMemory
from dragon_ms.virtual.device.tensors import BFLOAT16, widened

_NAMES = "int8 int16 int32 float16 float32 int64 uint64 uint8 uint16 uint32 float64"  # HcclDataType
_TYPES = [*map(np.dtype, _NAMES.split()), BFLOAT16]
_REDUCIBLE = {"int8", "int16", "int32", "int64", "float16", "float32", "bfloat16"}
_REDUCTIONS: dict[int, np.ufunc] = {0: np.add, 1: np.multiply, 2: np.maximum, 3: np.minimum}  # HcclReduceOp
_TIMEOUTS = {"HCCL_CONNECT_TIMEOUT": (120, 120, 7200), "HCCL_EXEC_TIMEOUT": (1836, 0, 2**31 - 1)}  # default, range
_FOR_EVER = 1e9
_WORDS_BYTES = 96


class Collective(NamedTuple):
    kind: str
    source: int
    target: int
    length: int
    """The elements of one rank's part."""
    type: int
    reduction: int | None
    peer: int | None
    """The other end of a Send or a Recv, or the root of a Broadcast."""

    def __str__(self) -> str:
        """What its peers must agree on."""
        how = "" if self.reduction is None else f" by {_REDUCTIONS[self.reduction].__name__}"
        root = f" from rank {self.peer}" if self.kind == "Broadcast" else ""
        return f"{self.kind} of {self.tensor}{how}{root}"

    @property
    def tensor(self) -> str:
        return f"{_TYPES[self.type]}[{self.length}]"


class Communicator:
    def __init__(self, name: str, rank: int, size: int) -> None:
        from dragon_ms.parallel.cpu_cluster.sockets import ClusterError
        from dragon_ms.parallel.cpu_cluster.transport import Transport

        self.rank, self.size = rank, size
        connect, execute = (_timeout(name) for name in _TIMEOUTS)
        try:
            self._transport = Transport(name, rank, size, execute, False, connect, "HCCL_EXEC_TIMEOUT")
        except ClusterError:
            raise Fault(
                f"rank {rank} of a group of {size} waited {connect:g} s for the others to join it "
                "(HCCL_CONNECT_TIMEOUT); the cause is in their logs"
            ) from None

    def close(self) -> None:
        self._transport.close()

    def run(self, call: Collective, memory: DeviceMemory) -> None:
        dtype = _TYPES[call.type]

        def view(address: int, parts: int = 1) -> np.ndarray:
            return memory.bytes_at(address, parts * call.length * dtype.itemsize).view(dtype).reshape(parts, -1)

        if call.kind in ("Send", "Recv"):
            self._pass(call, view(call.source or call.target).view(np.uint8))
            return
        if call.reduction is not None and dtype.name not in _REDUCIBLE:
            raise Fault(f"HCCL does not reduce {dtype}")
        self._agree(str(call))
        source = view(call.source, self.size if call.kind == "ReduceScatter" else 1)
        parts = self._transport.all_gather(source.view(np.uint8)).view(dtype)  # [ranks, parts, elements]
        if call.kind == "AllGather":
            view(call.target, self.size)[...] = parts[:, 0]
        elif call.reduction is None:
            view(call.target)[...] = parts[call.peer]
        else:
            combine, own = _REDUCTIONS[call.reduction], parts[:, self.rank if call.kind == "ReduceScatter" else 0]
            # A ring rounds to the tensor's type at each hop.
            view(call.target)[...] = reduce(lambda a, b: combine(widened(a), widened(b)).astype(dtype), own)

    def _agree(self, words: str) -> None:
        for rank, row in enumerate(self._transport.all_gather(np.frombuffer(_padded(words), np.uint8))):
            if (theirs := row.tobytes().decode().rstrip()) != words:
                raise Fault(
                    f"the ranks disagree: rank {self.rank} of the group calls {words}, and rank {rank} {theirs}"
                )

    def _pass(self, call: Collective, content: np.ndarray) -> None:
        """Each end learns of the other's call before any data moves, so a Send waits for its Recv."""
        assert call.peer is not None
        transport, sends = self._transport, call.kind == "Send"
        ends = (self.rank, call.peer) if sends else (call.peer, self.rank)
        route, peer = transport.create_group("the way from rank {} to rank {}".format(*ends), ends), int(sends)
        transport.send(peer, _padded(call.tensor), route)
        if (theirs := transport.receive(peer, _WORDS_BYTES, route).decode().rstrip()) != call.tensor:
            raise Fault(
                f"the ranks disagree: rank {self.rank} of the group calls {call}, and rank {call.peer} {theirs}"
            )
        if sends:
            transport.send(peer, content.tobytes(), route)
        else:
            content[...] = np.frombuffer(transport.receive(peer, content.size, route), np.uint8)


def _timeout(variable: str) -> float:
    """In seconds, of which 0 is no limit."""
    default, least, most = _TIMEOUTS[variable]
    text = os.environ.get(variable) or str(default)
    if not (text.isdecimal() and least <= int(text) <= most):
        raise Fault(f"{variable} must be a whole number from {least} to {most}, but is {text!r}")
    return int(text) or _FOR_EVER


def _padded(words: str) -> bytes:
    return words.encode().ljust(_WORDS_BYTES)
