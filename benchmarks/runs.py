"""Runs a job in a process of its own, and collects its records, its time and its peak memory."""

import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

WARM_UP_STEPS = 2
Record = dict[str, Any]


class Run(NamedTuple):
    records: list[Record]
    seconds: float
    peak_mb: float

    def step_seconds(self) -> float:
        return statistics.median([r["step_seconds"] for r in self.records if "step_seconds" in r][WARM_UP_STEPS:])


def watch(
    command: list[Any], output: Path, records: Path, most_seconds: float = math.inf, target_loss: float = -math.inf
) -> Run:
    """Runs a command to its end, or until it validates at the target loss or after its time."""

    def read() -> list[Record]:
        lines = records.read_text().splitlines(keepends=True) if records.exists() else []
        return [json.loads(line) for line in lines if line.startswith("{") and line.endswith("\n")]

    with output.open("w") as file:
        start, process = time.perf_counter(), subprocess.Popen(list(map(str, command)), stdout=file)
    stopped = False
    while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
        time.sleep(0.5)
        written, is_late = read(), time.perf_counter() - start > most_seconds
        has_arrived = any(record["loss"] <= target_loss for record in filter(is_validation, written))
        if not stopped and (has_arrived or (is_late and any(map(is_validation, written[-1:])))):
            process.kill()
            stopped = True
    process.returncode = os.waitstatus_to_exitcode(ended[1])
    if process.returncode and not stopped:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{output.read_text()}")
    return Run(read(), time.perf_counter() - start, ended[2].ru_maxrss / 1024)


def is_validation(record: Record) -> bool:
    return record.get("split") == "valid"


def dragon(*words: Any) -> list[Any]:
    return [sys.executable, "-m", "dragon_ms", *words]


def training_command(config: Path, folder: Path, settings: dict[str, Any]) -> list[Any]:
    options = [f"{key}={json.dumps(value)}" for key, value in settings.items()]
    return dragon("train", "--config", config, "--output_dir", folder, "--options", *options)


def train(config: Path, settings: dict[str, Any], target_loss: float = -math.inf) -> Run:
    """`dragon train`, as a user would launch it, in a folder that is then removed."""
    with tempfile.TemporaryDirectory() as scratch:
        output, folder = Path(scratch, "output"), Path(scratch, "run")
        command = training_command(config, folder, settings)
        return watch(command, output, folder / "metrics.jsonl", target_loss=target_loss)
