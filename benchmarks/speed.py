"""Runs dragon_ms beside `torch.compile` in alternating processes, and prints the ratios of their medians.

    python benchmarks/speed.py tinyshakespeare.txt --peer-python .venv-peer/bin/python

Our side is the real trainer, launched as a user would. Run it on a machine that does nothing else.
"""

import argparse
import math
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from runs import Record, Run, dragon, is_validation, train, training_command, watch
from workloads import BASE_CONFIG, SHAPES

FOLDER = Path(__file__).parent
TARGET_LOSS, VALIDATE_EVERY, MOST_STEPS = 1.85, 25, 1000


class Case(NamedTuple):
    shape: str
    trained: bool
    steps: int


CASES = {
    "small-trained": Case("small", True, 8),
    "long-trained": Case("long", True, 3),
    "small-fresh": Case("small", False, 8),
    "paper-fresh": Case("paper", False, 4),
    "decode": Case("paper", False, 5),
    "time-to-loss": Case("small", False, MOST_STEPS),
}


def reaches_target(record: Record) -> bool:
    return is_validation(record) and record["loss"] <= TARGET_LOSS


@dataclass
class Bench:
    text: Path
    peer_python: str
    scratch: Path
    trained: Path | None

    def settings(self, case: Case) -> dict[str, Any]:
        return SHAPES[case.shape].overrides(self.text) | {"runner_config.max_steps": case.steps}

    def trained_weights(self) -> tuple[Path, Path]:
        """As Pathway's file for the peer, and as our export. Unless they were given, they are trained first."""
        export, run = self.scratch / "trained", self.scratch / "training"
        if self.trained is None:
            self.trained = self.scratch / "trained.safetensors"
            subprocess.run(training_command(BASE_CONFIG, run, self.settings(CASES["time-to-loss"])), check=True)
            subprocess.run(dragon("convert", run, self.trained, "--to", "pathway"), check=True)
        if not export.exists():
            source = ("--from", "pathway", "--n_layer", str(SHAPES["small"].layers))
            subprocess.run(dragon("convert", self.trained, export, *source), check=True, stdout=subprocess.DEVNULL)
        return self.trained, export

    def ours(self, name: str) -> Run:
        case, output = CASES[name], self.scratch / "ours"
        if name == "decode":
            return watch([sys.executable, FOLDER / "decode.py", self.text], output, output)
        if name == "time-to-loss":
            return train(BASE_CONFIG, self.settings(case) | {"eval_step_interval": VALIDATE_EVERY}, TARGET_LOSS)
        weights = {"load_checkpoint": str(self.trained_weights()[1])} if case.trained else {}
        return train(BASE_CONFIG, self.settings(case) | {"do_eval": False} | weights)

    def peer(self, name: str, most_seconds: float = math.inf) -> Run:
        case, output = CASES[name], self.scratch / "peer"
        command = [self.peer_python, FOLDER / "torch_peer.py", self.text, "--shape", case.shape, "--steps", case.steps]
        command += {"decode": ["--decode"], "time-to-loss": ["--validate-every", VALIDATE_EVERY]}.get(name, [])
        command += ["--load", self.trained_weights()[0]] if case.trained else []
        return watch(command, output, output, most_seconds, TARGET_LOSS)


def speed_row(name: str, ours: list[Run], peer: list[Run]) -> str:
    shape = SHAPES[CASES[name].shape]
    tokens = 1 if name == "decode" else shape.batch * shape.length
    rate, peer_rate = (tokens / statistics.median(run.step_seconds() for run in runs) for runs in (ours, peer))
    peak, peer_peak = (statistics.median(run.peak_mb for run in runs) for runs in (ours, peer))
    return (
        f"{name}: {rate:.1f} against {peer_rate:.2f} tokens a second, {rate / peer_rate:.2f} times; "
        f"{peak:.0f} against {peer_peak:.0f} MB, {peak / peer_peak:.2f} times"
    )


def loss_row(ours: Run, peer: Run) -> str:
    def course(run: Run) -> str:
        losses = {record["step"]: record["loss"] for record in run.records if record["split"] == "valid"}
        outcome = "reached" if any(map(reaches_target, run.records)) else "NOT reached"
        early = f", {losses[300]:.3f} at step 300" if 300 in losses else ""
        return f"{run.seconds:.0f} s ({outcome} at step {max(losses)}: {losses[max(losses)]:.3f}{early})"

    return f"time-to-loss {TARGET_LOSS}: {course(ours)} against {course(peer)}, {ours.seconds / peer.seconds:.2f} times"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="the text to train on; the published figures use Tiny Shakespeare")
    parser.add_argument("--peer-python", default=sys.executable, help="a Python that has torch and safetensors")
    parser.add_argument("--trained", type=Path, help="`small` weights in Pathway's format; default: train 1,000 steps")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=3, help="of each case but time-to-loss, which runs once")
    parser.add_argument("--patience", type=float, default=math.inf, help="stop the peer after so many times our time")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(arguments.text.resolve(), arguments.peer_python, Path(scratch), arguments.trained)
        for name in arguments.cases:
            if name == "time-to-loss":
                run = bench.ours(name)
                print(loss_row(run, bench.peer(name, arguments.patience * run.seconds)), flush=True)
                continue
            ours, peer = zip(*[(bench.ours(name), bench.peer(name)) for _ in range(arguments.rounds)], strict=True)
            print(speed_row(name, list(ours), list(peer)), flush=True)


if __name__ == "__main__":
    main()
