"""Streams run their tasks in order, beside each other and behind the host."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any

import numpy as np

Task = Callable[[], Any]


class Stream:
    def __init__(self) -> None:
        self._tasks: SimpleQueue[tuple[Task, Future[Any]]] = SimpleQueue()
        self.last: Future[Any] = Future()
        self.last.set_result(None)
        threading.Thread(target=self._run, daemon=True).start()

    def add(self, task: Task) -> Future[Any]:
        self.last = Future()
        self._tasks.put((task, self.last))
        return self.last

    def _run(self) -> None:
        np.seterr(all="ignore")  # a device overflows without a word
        while True:
            task, outcome = self._tasks.get()
            try:
                outcome.set_result(task())
            except Exception as error:
                outcome.set_exception(error)


def aside(task: Task) -> Future[Any]:
    """For a wait that belongs to no stream."""
    outcome: Future[Any] = Future()

    def run() -> None:
        try:
            outcome.set_result(task())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome
