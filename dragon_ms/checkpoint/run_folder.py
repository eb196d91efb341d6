"""The names of the files and folders in a run's `output_dir`."""

from pathlib import Path

CONFIG_FILE = "config.yaml"
"""The resolved settings."""
MANIFEST_FILE = "config.json"
METRICS_FILE = "metrics.jsonl"
FIRST_VALIDATION_FILE = "pre_step_validation.json"
LOCK_FILE = ".lock"
CHECKPOINT_FOLDER = "checkpoint"
TOKENIZER_FOLDER = "tokenizer"
"""A step folder and an export have one too."""
LOG_FOLDER = "log"


def log_file(folder: Path, rank: int) -> Path:
    return folder / LOG_FOLDER / f"rank_{rank}" / "info.log"
