"""Runs functions in processes of their own, which may crash, hang or run out of memory without ending this one."""

from __future__ import annotations

import ctypes
import faulthandler
import os
import pickle
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Protocol

import psutil

from dragon_ms.errors import DragonError
from dragon_ms.runtime.launch import is_launch_variable

_POLL_SECONDS = 0.02
_CAUSE_LINES, _LOG_LINES = 6, 25
_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Task:
    name: str
    action: Callable[[], Any]
    """It and its result are pickled."""
    log: Path
    """Takes all that the process prints."""
    environment: Mapping[str, str] = field(default_factory=dict)
    """Laid over this process's variables, less its launcher's."""
    time_limit: float | None = None
    memory_limit: int | None = None
    """Of resident bytes."""
    exits: bool = False
    """Whether the action ends the process itself. Status 0 then stands for the result None."""


class ChildError(DragonError):
    """A child gave no result, through no mistake of the user's."""

    exit_status = 1

    def __init__(self, task: Task, cause: str) -> None:
        self.cause = cause
        """One line that goes on from the child's name: "raised ValueError: ..."."""
        self.log = task.log
        tail = "\n".join(_lines_of(task.log)[-_LOG_LINES:])
        super().__init__(f"The process for {task.name} {cause}" + (f"\nIts last lines:\n{tail}" if tail else ""))


class MemoryLimitError(ChildError):
    def __init__(self, task: Task, resident_bytes: int) -> None:
        super().__init__(task, f"passed its memory limit, at {resident_bytes / 2**20:,.0f} MiB")
        self.resident_bytes = resident_bytes


class Process(Protocol):
    """The part of `subprocess.Popen` that is used here."""

    @property
    def pid(self) -> int | None: ...

    def poll(self) -> int | None: ...

    def kill(self) -> None: ...

    def wait(self) -> object: ...


Start = Callable[[Path, Mapping[str, str], Path], Process]
"""Starts a process that calls `serve` on a file, with these variables and this log."""


def spawn(request: Path, environment: Mapping[str, str], log: Path) -> Process:
    """A new interpreter, which reads even the dynamic loader's variables anew."""
    command = [sys.executable, "-c", f"import sys, {__name__} as child; child.serve(sys.argv[1])", str(request)]
    with log.open("ab") as output:
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environment)


def run_child(task: Task) -> Any:
    """The task's result. A DragonError of its own is raised again here, and any other failure is a ChildError."""
    return run_children([task])[0]


def run_children(
    tasks: Sequence[Task],
    start: Start = spawn,
    watch: Callable[[], object] = lambda: None,
    consequences: tuple[type[DragonError], ...] = (),
) -> list[Any]:
    """Runs the tasks side by side, and calls `watch` meanwhile. The first that fails ends the others.

    An error among `consequences` only tells that a peer has failed, so the peer's own error is waited for.
    """
    results: dict[int, Any] = {}
    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(TemporaryDirectory(prefix="dragon_child_")))
        children = [_Child(task, folder / str(index), start, cleanup) for index, task in enumerate(tasks)]
        while len(results) < len(tasks):
            time.sleep(_POLL_SECONDS)
            for index, child in enumerate(children):
                if index not in results and child.has_ended():
                    result = results[index] = child.result()
                    if isinstance(result, DragonError) and not isinstance(result, consequences):
                        raise result
            watch()
    if error := next((result for result in results.values() if isinstance(result, DragonError)), None):
        raise error
    return [results[index] for index in range(len(tasks))]


def child_environment() -> dict[str, str]:
    """For a process that works alone: without the launcher's variables, and able to import this very package."""
    own = {name: value for name, value in os.environ.items() if not is_launch_variable(name)}
    return own | {"PYTHONPATH": os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), own.get("PYTHONPATH")]))}


def cause_of(error: BaseException) -> str:
    """An error's message on one line, without the rules and the call stacks that MindSpore puts around it."""
    message = str(error).partition("- C++ Call Stack")[0]
    lines = [words for line in message.splitlines() if (words := line.strip("- \t"))]
    return " ".join(lines[:_CAUSE_LINES])


@dataclass(frozen=True)
class _Raised:
    cause: str


class _Child:
    def __init__(self, task: Task, request: Path, start: Start, cleanup: ExitStack) -> None:
        self._task, self._answer, self._began = task, request.with_suffix(".answer"), time.monotonic()
        request.write_bytes(pickle.dumps(task.action))
        task.log.parent.mkdir(parents=True, exist_ok=True)
        task.log.write_bytes(b"")
        dumps = {"MS_OM_PATH": str(task.log.parent)}  # or MindSpore leaves a failed graph in the working folder
        self._process = start(request, {**dumps, **child_environment(), **task.environment}, task.log)
        cleanup.callback(self._process.wait)
        cleanup.callback(self._process.kill)

    def has_ended(self) -> bool:
        task = self._task
        if self._process.poll() is not None:
            return True
        if task.time_limit and time.monotonic() - self._began > task.time_limit:
            raise ChildError(task, f"did not end within {task.time_limit:g} seconds")
        with suppress(psutil.NoSuchProcess):
            if task.memory_limit and (used := psutil.Process(self._process.pid).memory_info().rss) > task.memory_limit:
                raise MemoryLimitError(task, used)
        return False

    def result(self) -> Any:
        if not self._answer.exists():
            if self._task.exits and self._process.poll() == 0:
                return None
            raise ChildError(self._task, self._ending())
        result = pickle.loads(self._answer.read_bytes())
        if isinstance(result, _Raised):
            raise ChildError(self._task, result.cause)
        return result

    def _ending(self) -> str:
        status = self._process.poll() or 0
        if status >= 0:
            return ": ".join([f"ended with status {status}", *_lines_of(self._task.log)[-1:]])
        why = "as when memory runs out" if status == -signal.SIGKILL else signal.strsignal(-status)
        return f"ended with signal {-status} ({why})"


def serve(request: str | Path) -> None:
    """The child's side."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which ends its children
    end_with_parent()
    faulthandler.enable()
    request = Path(request)
    try:
        result = pickle.loads(request.read_bytes())()
    except Exception as error:
        traceback.print_exc()
        is_users = isinstance(error, DragonError) and not isinstance(error, ChildError)
        result = error if is_users else _Raised(f"raised {type(error).__name__}: {cause_of(error)}")
    request.write_bytes(pickle.dumps(result))
    request.rename(request.with_suffix(".answer"))
    if isinstance(result, DragonError | _Raised):  # MindSpore's exit handlers would wait for the other ranks
        sys.stdout.flush()
        os._exit(1)


def end_with_parent(number: int = signal.SIGKILL) -> None:
    """Has the system send this process a signal when its parent ends. An orphan would keep its device and its ports."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, number)


def _lines_of(log: Path) -> list[str]:
    lines = log.read_text(encoding="utf-8", errors="replace").splitlines()
    return [line for line in lines if line.strip() and not line.startswith("Extension modules:")]
