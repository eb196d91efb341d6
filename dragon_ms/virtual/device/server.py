"""The device's end of `cann/link.cc`."""

import json
import socket
import struct
import sys
import threading
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

from dragon_ms.virtual.device.faults import Fault
from dragon_ms.virtual.device.npu import Npu

_REQUEST = struct.Struct("QQQ")  # id, the text's bytes, the payload's
_REPLY = struct.Struct("QqQQQ")  # id, status, two values, the payload's bytes


def serve(npu: Npu) -> None:
    """A request calls a method of `npu`. What must wait returns a Future, so that other requests go on meanwhile."""
    host, writing = socket.socket(fileno=sys.stdin.fileno()), threading.Lock()
    requests = host.makefile("rb")

    def answer(number: int, outcome: Future[Any]) -> None:
        status, values, payload = _encode(outcome)
        with writing, suppress(OSError):
            host.sendall(_REPLY.pack(number, status, *(*values, 0, 0)[:2], len(payload)))
            host.sendall(payload)

    with suppress(ConnectionError):
        while len(header := requests.read(_REQUEST.size)) == _REQUEST.size:
            number, text_bytes, payload_bytes = _REQUEST.unpack(header)
            text, payload = requests.read(text_bytes), requests.read(payload_bytes)
            if (len(text), len(payload)) != (text_bytes, payload_bytes):
                return
            method, *arguments = json.loads(text)
            outcome = _call(getattr(npu, method), *arguments, *[payload] if payload else [])
            if number:
                outcome.add_done_callback(partial(answer, number))
            elif outcome.done() and (error := outcome.exception()):
                npu.fail(error)


def _call(method: Any, *arguments: Any) -> Future[Any]:
    outcome: Future[Any] = Future()
    try:
        result = method(*arguments)
    except Fault as fault:
        outcome.set_exception(fault)
        return outcome
    if isinstance(result, Future):
        return result
    outcome.set_result(result)
    return outcome


def _encode(outcome: Future[Any]) -> tuple[int, tuple[int, ...], bytes]:
    """A result is nothing, a number, two numbers or bytes."""
    if error := outcome.exception():
        return getattr(error, "status", Fault.status), (), f"Virtual NPU: {error}".encode()
    result = outcome.result()
    if isinstance(result, bytes):
        return 0, (), result
    return 0, result if isinstance(result, tuple) else (int(result or 0),), b""
