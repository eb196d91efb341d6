"""Trains each file of configs/variants/ on Tiny Shakespeare, and prints a Markdown table of validation losses.

    python benchmarks/variants.py [NAME...] [--seeds 0 1 2] [--text FILE]
    python benchmarks/variants.py --firing [--text FILE]

`--firing` compares a larger model's first 300 steps with and without firing targets. Run that on a quiet machine.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import dragon_ms
from dragon_ms.config import Config
from dragon_ms.model.weights import parameter_count
from dragon_ms.run_folder.metrics import read_metrics

CONFIGS = Path(__file__).parents[1] / "configs"
FIRING_RUN = {"runner_config": {"batch_size": 1, "max_steps": 300}, "eval_step_interval": 300}
BYTES = 256


def train(file: Path, overrides: dict[str, Any]) -> tuple[Config, list[dict[str, Any]]]:
    """The settings and the metrics of a run whose folder is thrown away."""
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        config = dragon_ms.load_config(file, overrides | {"output_dir": folder})
        dragon_ms.train(config)
        return config, list(read_metrics(Path(folder)))


def last_validation(metrics: list[dict[str, Any]]) -> float:
    return [record["loss"] for record in metrics if record["split"] == "valid"][-1]


def loss_table(names: list[str], seeds: list[int], overrides: dict[str, Any]) -> Iterator[str]:
    yield "| File | Parameters | Forward MFLOP a token | Validation loss |\n|---|---|---|---|"
    for name in names:
        runs = [train(CONFIGS / "variants" / f"{name}.yaml", overrides | {"seed": seed}) for seed in seeds]
        settings = runs[0][0].model_settings.replace(vocab_size=BYTES)
        losses = ", ".join(f"{last_validation(metrics):.3f}" for _, metrics in runs)
        megaflops = settings.forward_flops_per_token() / 1e6
        yield f"| `{name}` | {parameter_count(settings):,} | {megaflops:.2f} | {losses} |"


def firing_table(overrides: dict[str, Any]) -> Iterator[str]:
    yield "| `firing_targets` | Tokens a second, steps 2-50 | Steps 2-300 | Validation loss |\n|---|---|---|---|"
    for kind in ("disabled", "gaussian_estimate"):
        choice = {"model.model_config.initialization.firing_targets.kind": kind}
        config, metrics = train(CONFIGS / "cpu" / "shakespeare.yaml", overrides | FIRING_RUN | choice)
        seconds = [record["step_seconds"] for record in metrics if record["split"] == "train"][1:]  # the first compiles
        tokens = config.global_batch_size * config.model_settings.seq_length
        early, whole = (tokens * len(part) / sum(part) for part in (seconds[:49], seconds))
        yield f"| `{kind}` | {early:,.0f} | {whole:,.0f} | {last_validation(metrics):.3f} |"


def main() -> None:
    known = sorted(
        (file.stem for file in (CONFIGS / "variants").glob("*.yaml")), key=lambda name: (name != "plain", name)
    )
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "names", nargs="*", default=known, metavar="NAME", help="files of configs/variants/; default: all"
    )
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--text", type=Path, help="a copy of Tiny Shakespeare, in place of the download")
    parser.add_argument("--firing", action="store_true")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(known):
        parser.error(f"no such variant: {', '.join(sorted(unknown))}; choose from {', '.join(known)}")

    overrides: dict[str, Any] = {"generation.sample_after_training": False}
    if arguments.text:
        overrides["train_dataset.data_loader"] = {"source": "local_text", "path": str(arguments.text)}
    table = firing_table(overrides) if arguments.firing else loss_table(arguments.names, arguments.seeds, overrides)
    for line in table:
        print(line, flush=True)


if __name__ == "__main__":
    main()
