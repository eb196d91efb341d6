"""Ctrl-C, SIGTERM, a hang-up and the end of `msrun` become a request that the loop serves between two steps.

The first two cannot be told apart: each run of a graph installs MindSpore's own SIGINT handler, which raises SIGTERM.
"""

import atexit
import os
import re
import signal
import threading
import time
from contextlib import suppress
from types import FrameType
from typing import Any

from dragon_ms.errors import DragonError

_ECHO_SECONDS = 2.0  # launchers pass on a signal that their workers have already had
_GRACE_SECONDS = 5.0  # for work in hand. Schedulers commonly kill a job 30 s after they have asked it to stop


class Stopped(DragonError):
    """A signal ended the run, after a checkpoint was saved."""

    exit_status = 128 + signal.SIGTERM


class StopRequest:
    """While entered, a signal sets `received`. On a terminal, a later one interrupts at once."""

    def __init__(self) -> None:
        self.received = False
        self._received_at = 0.0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "StopRequest":
        if threading.current_thread() is threading.main_thread():  # Python lets no other thread set handlers
            hang_up = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]  # as under nohup
            numbers = (signal.SIGINT, signal.SIGTERM, *hang_up)
            self._previous = {number: signal.signal(number, self._handle) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def is_overdue(self) -> bool:
        return self.received and time.monotonic() - self._received_at >= _GRACE_SECONDS

    def _handle(self, number: int, _frame: FrameType | None) -> None:
        if not self.received:
            self.received, self._received_at = True, time.monotonic()
            with suppress(OSError):  # not through sys.stderr, which the interrupted code may be using
                os.write(2, b"\nSaving a checkpoint before stopping.\n")
        elif number != signal.SIGHUP and os.isatty(2) and time.monotonic() - self._received_at > _ECHO_SECONDS:
            raise KeyboardInterrupt


def end_with_msrun() -> None:
    """Has the system send this worker SIGTERM when its `msrun` ends, which passes on no signal itself.

    Without `--join True`, `msrun` is meant to leave its workers behind.
    """
    if "MS_SCHED_HOST" not in os.environ or os.environ.get("MS_ROLE") == "MS_SCHED":
        return
    import psutil

    from dragon_ms.runtime.child import end_with_parent
    from dragon_ms.runtime.launch import is_msrun

    with suppress(psutil.Error):
        msrun = psutil.Process(os.getppid())
        if not (is_msrun(msrun) and re.search(" --join[ =]True ", " ".join(msrun.cmdline()))):
            return
        end_with_parent(signal.SIGTERM)
        if os.getppid() != msrun.pid:
            signal.raise_signal(signal.SIGTERM)
        tails = [child for child in msrun.children() if child.name() == "tail"]

        @atexit.register
        def end_tails() -> None:
            """They show the workers' logs, and would hold the terminal or a pipe for ever."""
            for tail in tails if os.getppid() != msrun.pid else ():
                with suppress(psutil.Error):
                    tail.terminate()
