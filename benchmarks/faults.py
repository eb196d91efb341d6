"""Kills a training run at random moments and fills its disk during a save, then compares it with an unbroken run.

    python -m benchmarks.faults [--kills 100] [--steps 2000] [--small-disk FOLDER]

FOLDER is on a file system of a few tens of MiB, which this fills. Linux makes a private one with

    unshare -rm sh -c 'mkdir -p disk && mount -t tmpfs -o size=32m tmpfs disk && python -m benchmarks.faults ...'

Each launch is a fork of this process, so the imports are paid for once. It exits with 1 if anything was lost.
"""

import argparse
import errno
import multiprocessing
import os
import random
import re
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

import dragon_ms.train.run_modes
import dragon_ms.train.step.train_step  # noqa: F401 (imported before the forks)
from dragon_ms.checkpoint import CheckpointStore, open_checkpoint
from dragon_ms.cli.main import main as dragon
from dragon_ms.run_folder.metrics import METRICS_FILE, read_metrics

REPOSITORY = Path(__file__).parents[1]
JOB = REPOSITORY / "configs/cpu/python_docs.yaml"
SAVE_EVERY = 4
OVERRIDES = (
    "model.model_config={n_layer: 1, n_embd: 32, n_head: 2, latent_total: 256, seq_length: 32, dropout: 0.1}",
    "runner_config.batch_size=4",
    "eval_step_interval=500",
    "generation.sample_after_training=false",
    f"callbacks.CheckpointMonitor.save_checkpoint_steps={SAVE_EVERY}",
)
POLL_SECONDS = 0.005
MOST_GROWTH = 1.02
SMALL_DISK_BYTES = 1 << 28


class Launch:
    """One start of the job in `folder`, which continues from the newest checkpoint there."""

    def __init__(self, folder: Path, steps: int, log: Path, async_save: bool) -> None:
        self.folder, self.log = folder, log
        words = ["train", "--config", JOB, "--output_dir", folder, "--max_steps", steps, "--resume_training", True]
        words += ["--options", *OVERRIDES, f"callbacks.CheckpointMonitor.async_save={async_save}"]
        log.write_text("")
        self.process = multiprocessing.get_context("fork").Process(target=self._run, args=[list(map(str, words))])
        self.process.start()

    def _run(self, words: list[str]) -> None:
        with self.log.open("a") as file:
            for stream in (sys.stdout, sys.stderr):
                os.dup2(file.fileno(), stream.fileno())
        sys.modules["__main__"].__file__ = str(REPOSITORY / "run_dragon.py")  # so that graphs are cached
        sys.exit(dragon(words))

    @property
    def step(self) -> int:
        """The last step in metrics.jsonl."""
        try:
            with (self.folder / METRICS_FILE).open("rb") as file:
                file.seek(max(file.seek(0, os.SEEK_END) - 1000, 0))
                return int([0, *re.findall(rb'"step": (\d+),', file.read())][-1])
        except FileNotFoundError:
            return 0

    def wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            require(self.process.is_alive() or condition(), f"the job ended early:\n{self.log.read_text()}")
            time.sleep(POLL_SECONDS)

    def finish(self, status: int = 0) -> None:
        self.process.join()
        require(self.process.exitcode == status, f"exit status {self.process.exitcode}:\n{self.log.read_text()}")


def require(condition: bool, failure: str) -> None:
    if not condition:
        sys.exit(f"FAILED: {failure}")


def newest_whole(folder: Path) -> int:
    """Every step folder that can be seen must pass its checksums."""
    store = CheckpointStore(folder)
    for step in store.steps():
        open_checkpoint(store.path_of(step))
    return max(store.steps(), default=0)


def outcome(folder: Path) -> tuple[list[dict[str, Any]], dict[str, bytes]]:
    checkpoint = open_checkpoint(folder)
    metrics = [record | {"step_seconds": None} for record in read_metrics(folder)]
    return metrics, {name: checkpoint.read(name).tobytes() for name in checkpoint.tensors}


def run_unbroken(folder: Path, steps: int, log: Path) -> None:
    launch, resident = Launch(folder, steps, log, async_save=True), {}
    for step in (steps // 10, steps // 4, steps // 2, steps - steps // 40):
        launch.wait_until(lambda: launch.step >= step)  # noqa: B023 (called at once)
        resident[step] = psutil.Process(launch.process.pid).memory_info().rss / 2**20
    launch.finish()
    print("Resident memory:", ", ".join(f"{size:.1f} MiB at step {step}" for step, size in resident.items()))
    require(max(resident.values()) <= MOST_GROWTH * resident[steps // 10], "memory grows")


def run_with_kills(folder: Path, steps: int, log: Path, kills: int, rng: random.Random) -> None:
    moments, saved, start_up = Counter[str](), 0, 1.0
    for kill in range(kills):
        reached = max((record["step"] for record in read_metrics(folder)), default=0)
        launch, began = Launch(folder, steps, log, async_save=kill % 2 == 0), time.monotonic()
        if in_start_up := rng.random() < 0.2:
            time.sleep(rng.uniform(0, start_up))
        else:
            target = reached + rng.randint(1, max(steps // kills // 2, 1))
            launch.wait_until(lambda: launch.step >= target)  # noqa: B023 (called at once)
            start_up = time.monotonic() - began
            time.sleep(rng.uniform(0, 0.02))
        finished = max(CheckpointStore(folder).steps(), default=0)
        launch.process.kill()
        launch.finish(-signal.SIGKILL)
        is_saving = any((folder / "checkpoint").glob(".step_*"))
        moments[
            "in start-up" if in_start_up and launch.step <= reached else "in a save" if is_saving else "between saves"
        ] += 1
        require((newest := newest_whole(folder)) >= max(saved, finished), f"kill {kill + 1} lost a checkpoint")
        saved = newest
    Launch(folder, steps, log, async_save=False).finish()
    print(f"{kills} kills up to step {saved}:", ", ".join(f"{count} {moment}" for moment, count in moments.items()))


def run_on_a_filling_disk(folder: Path, steps: int, log: Path) -> None:
    """Room is left for the logs, but for only half of a checkpoint."""
    for async_save in (False, True):
        launch, target = Launch(folder, steps, log, async_save), newest_whole(folder) + 5 * SAVE_EVERY
        launch.wait_until(lambda: launch.step >= target)  # noqa: B023 (called at once)
        launch.process.terminate()  # it saves and stops
        launch.process.join()
        saved = open_checkpoint(folder)
        ballast = fill(folder.parent / "ballast", leave=saved.record.files[0].bytes // 2)
        Launch(folder, steps, log, async_save).finish(status=2)
        error = log.read_text().splitlines()[-1]
        require("step_" in error and "the disk is full" in error, f"the disk did not fill during a save: {error}")
        require(newest_whole(folder) == saved.step, "the full disk lost a checkpoint")
        print(f"Full disk, async_save {async_save}: {error}")
        ballast.unlink()
    Launch(folder, steps, log, async_save=False).finish()


def fill(ballast: Path, leave: int) -> Path:
    with ballast.open("wb", buffering=0) as file:
        try:
            while file.write(bytes(1 << 16)):
                pass
        except OSError as error:
            require(error.errno == errno.ENOSPC, str(error))
        file.truncate(file.tell() - leave)
    return ballast


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--small-disk", type=Path, metavar="FOLDER")
    args = parser.parse_args()
    if args.small_disk and shutil.disk_usage(args.small_disk).total > SMALL_DISK_BYTES:
        parser.error(f"{args.small_disk} is on a file system of over {SMALL_DISK_BYTES >> 20} MiB, which is not filled")
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory(dir=args.small_disk) as small:
        unbroken, killed, filled, log = *(Path(scratch, name) for name in "ab"), Path(small, "c"), Path(scratch, "log")
        run_unbroken(unbroken, args.steps, log)
        broken = {}
        if args.kills:
            run_with_kills(killed, args.steps, log, args.kills, random.Random(args.seed))
            broken["killed"] = killed
        if args.small_disk:
            run_on_a_filling_disk(filled, args.steps, log)
            broken["full disk"] = filled
        for name, folder in broken.items():
            require(outcome(folder) == outcome(unbroken), f"the {name} run differs from the unbroken one")
            print(f"The {name} run: every metric of {args.steps} steps, every weight and moment is the unbroken run's")


if __name__ == "__main__":
    main()
