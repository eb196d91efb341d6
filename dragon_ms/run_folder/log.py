"""Where a run's log goes: the console, and log/rank_N/info.log in its folder."""

import logging
import sys
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from dragon_ms.run_folder.paths import log_file

_PACKAGE = logging.getLogger("dragon_ms")
_DATED = logging.Formatter("%(asctime)s - %(levelname)s - %(message)s")


class RunLog(logging.Handler):
    """While entered, takes the package's log. DEBUG records reach the file only, and warnings go to standard error.

    A closed pipe or a full disk loses log lines, never the run: `| tee` dies of the Ctrl-C that must save a checkpoint.
    """

    def __init__(self, rank: int = 0, keeps_stdout_clear: bool = False) -> None:
        super().__init__()
        self.rank, self._keeps_stdout_clear = rank, keeps_stdout_clear
        self._file: TextIO | None = None
        self._early_lines: list[str] = []

    def __enter__(self) -> "RunLog":
        self._outer = _PACKAGE.level, _PACKAGE.propagate
        _PACKAGE.setLevel(logging.DEBUG)
        _PACKAGE.propagate = False
        _PACKAGE.addHandler(self)
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        _PACKAGE.removeHandler(self)
        _PACKAGE.setLevel(self._outer[0])
        _PACKAGE.propagate = self._outer[1]
        if self._file:
            with suppress(OSError), self._file:
                if error:
                    self._keep(logging.makeLogRecord({"levelname": "ERROR", "msg": str(error) or repr(error)}))

    def keep_in(self, folder: Path) -> None:
        """Starts the file, once the folder is known to be this run's. It begins with the lines so far."""
        path = log_file(folder, self.rank)
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = path.open("a", encoding="utf-8", errors="backslashreplace", buffering=1)
        self._file.writelines(self._early_lines)
        self._early_lines.clear()

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):
            self._keep(record)
        with suppress(OSError):
            if record.levelno >= logging.WARNING:
                _show(f"warning: {record.getMessage()}", sys.stderr)
            elif record.levelno >= logging.INFO and self.rank == 0:
                _show(record.getMessage(), sys.stderr if self._keeps_stdout_clear else sys.stdout)

    def _keep(self, record: logging.LogRecord) -> None:
        (self._file.write if self._file else self._early_lines.append)(_DATED.format(record) + "\n")


def _show(text: str, stream: TextIO) -> None:
    encoding = stream.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding), file=stream, flush=True)
