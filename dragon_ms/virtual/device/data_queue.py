"""The queue that the host fills ahead of a sunk graph, whose GetNext empties it."""

import threading
from collections import deque

import numpy as np

from dragon_ms.virtual.device.faults import Fault


class DataQueue:
    def __init__(self, capacity: int) -> None:
        self._capacity, self._is_stopped = capacity, False
        self._rows: deque[list[np.ndarray]] = deque()
        self._changed = threading.Condition()

    def __len__(self) -> int:
        return len(self._rows)

    def put(self, row: list[np.ndarray]) -> None:
        with self._changed:
            self._changed.wait_for(lambda: len(self._rows) < self._capacity or self._is_stopped)
            self._rows.append(row)
            self._changed.notify_all()

    def get(self) -> list[np.ndarray]:
        with self._changed:
            self._changed.wait_for(lambda: self._rows or self._is_stopped)
            if not self._rows:
                raise Fault("its queue was stopped")
            self._changed.notify_all()
            return self._rows.popleft()

    def stop(self) -> None:
        with self._changed:
            self._is_stopped = True
            self._changed.notify_all()
