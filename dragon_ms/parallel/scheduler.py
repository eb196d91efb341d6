"""`msrun` waits for its scheduler, and the scheduler for workers that may have ended before they ever joined."""

import os
import signal
import time
from contextlib import suppress

import psutil

from dragon_ms.runtime.child import end_with_parent
from dragon_ms.runtime.launch import is_msrun

_POLL_SECONDS = 0.2
_GRACE_SECONDS = 10  # for the other nodes' workers to take their leave


def end_with_workers() -> None:
    """Forks. The child goes on as the scheduler, and this process ends it once the node's workers have all ended."""
    launcher = psutil.Process(os.getppid())
    if not is_msrun(launcher):
        return
    if (scheduler := os.fork()) == 0:
        end_with_parent()
        return
    last_seen = time.monotonic()
    while time.monotonic() - last_seen < _GRACE_SECONDS:
        time.sleep(_POLL_SECONDS)
        ended, status = os.waitpid(scheduler, os.WNOHANG)
        if ended:
            os._exit(int(status != 0))
        if _may_have_workers(launcher):
            last_seen = time.monotonic()
    os.kill(scheduler, signal.SIGKILL)
    os._exit(0)  # the workers' own statuses tell msrun how the job went


def _may_have_workers(launcher: psutil.Process) -> bool:
    """Of msrun's children, the workers alone lead sessions. Without `--join True` it leaves while they run."""
    with suppress(psutil.Error, ProcessLookupError):
        children = launcher.children()
        return not children or any(os.getsid(c.pid) == c.pid and c.status() != psutil.STATUS_ZOMBIE for c in children)
    return True
