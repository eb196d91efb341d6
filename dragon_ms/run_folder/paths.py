"""A run's `output_dir`: the names of its files and folders, and a job's hold on it."""

import errno
import os
import weakref
from contextlib import suppress
from pathlib import Path

CONFIG_FILE = "config.yaml"
"""The resolved settings."""
MANIFEST_FILE = "config.json"
METRICS_FILE = "metrics.jsonl"
FIRST_VALIDATION_FILE = "pre_step_validation.json"
LOCK_FILE = ".lock"
MARKER_PREFIX = ".job_"
CHECKPOINT_FOLDER = "checkpoint"
TOKENIZER_FOLDER = "tokenizer"
"""A step folder and an export have one too."""
LOG_FOLDER = "log"


def log_file(folder: Path, rank: int) -> Path:
    return folder / LOG_FOLDER / f"rank_{rank}" / "info.log"


class RunFolder:
    """The folder that a job began in, whatever becomes of its name: the user may move it, and start another run."""

    def __init__(self, name: Path, job: str) -> None:
        descriptor = os.open(name, os.O_RDONLY | os.O_DIRECTORY)
        weakref.finalize(self, os.close, descriptor)
        self.name, self.job = name, job
        self.anchor = Path(f"/proc/self/fd/{descriptor}")
        """Leads this process to the folder wherever it is. Everything is written through it."""
        self.marker = self.anchor / f"{MARKER_PREFIX}{job}"
        """Exists while the folder is this job's. A job that takes the folder over removes it."""

    @property
    def path(self) -> Path:
        """Where people and other processes find the folder now."""
        with suppress(OSError):
            if self.name.samefile(self.anchor):
                return self.name
        return self.anchor.resolve()

    def is_lost(self) -> bool:
        """Whether it has been deleted, or has become another job's."""
        try:
            os.utime(self.marker)  # which also keeps it from the cleaners of scratch space
        except OSError as error:
            return error.errno in (errno.ENOENT, errno.ESTALE)
        return False
