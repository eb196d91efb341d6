"""Which model learns most for its compute? Prints the tables of docs/benchmarks.md, "Gated BDH".

    python benchmarks/quality.py tinyshakespeare.txt [--tables models parts race recall]

It keeps each run in `--work`, so a second call goes on where the first one stopped.
"""

import argparse
import json
import math
import random
import shutil
import statistics
import subprocess
import sysconfig
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import recall
from runs import Run, dragon, is_validation, training_command, watch

from dragon_ms.config import dump_config, load_config, parse_model_settings
from dragon_ms.model.weights import parameter_count
from dragon_ms.run_folder.metrics import read_metrics

CONFIGS = Path(__file__).parents[1] / "configs"
MODELS = ("Plain BDH", "Gated BDH", "Transformer, equal parameters", "Transformer, equal FLOPs")
PARTS = ("forget_gate", "write_gate", "convolution", "layer_gains", "merge_predictions")
CORPORA, SEEDS = ("prose", "code"), (0, 1, 2)
ROWS, LENGTH, BYTES, HELD_OUT = 8, 128, 256, 1 << 16
FIRST_RATE = 8e-3
PLAIN = {"gating": {"enabled": False}, "rotary_embedding": "rope"}
ADAMW = {"type": "AdamW", "betas": [0.9, 0.999], "weight_decay": 0.1}
PLAIN_RECIPE = {  # `make train` at commit 7168f04
    "model.model_config": PLAIN | {"n_layer": 4},
    "optimizer": ADAMW,
    "lr_schedule": {"type": "CosineWithWarmUpLR", "learning_rate": 3e-3, "lr_end": 3e-4},
    "lr_schedule.warmup_steps": 20,
    "lr_schedule.warmup_lr_init": 3e-4,
}


@dataclass(frozen=True)
class Size:
    width: int
    neurons: int
    steps: int
    wider: int  # the width of the Transformer of equal FLOPs

    def bdh(self, gating: dict[str, Any] | None = None) -> dict[str, Any]:
        shape = {"n_layer": 3, "n_embd": self.width, "latent_total": self.neurons, "seq_length": LENGTH}
        return shape | (PLAIN if gating is None else {"gating": {"enabled": True, **gating}})

    def model(self, name: str) -> dict[str, Any]:
        if name.endswith("BDH"):
            return self.bdh({} if name == "Gated BDH" else None)
        layers, width, measure = (4, self.wider, flops) if name.endswith("FLOPs") else (2, self.width, parameters)
        shape = {"model_type": "telechat3", "seq_length": LENGTH, "num_hidden_layers": layers, "hidden_size": width}
        shape |= {"num_attention_heads": 4, "num_key_value_heads": 4}
        candidates = ({**shape, "intermediate_size": units} for units in range(width, 6 * width, 8))
        return min(candidates, key=lambda model: abs(measure(model) - measure(self.bdh({}))))


SIZES = {"small": Size(64, 512, 500, 96), "large": Size(128, 1024, 500, 160)}


def settings_of(model: dict[str, Any]) -> Any:
    own = {} if "model_type" in model else {"normalization": {"affine": False}}
    return parse_model_settings({**model, **own, "vocab_size": BYTES})


def parameters(model: dict[str, Any]) -> int:
    return parameter_count(settings_of(model))


def flops(model: dict[str, Any]) -> int:
    return settings_of(model).training_flops_per_token(LENGTH)


def write_corpora(prose: Path, work: Path) -> None:
    """The code is this Python's own library, in shuffled files. The end of each text is held out."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    random.Random(0).shuffle(files)
    for name, paths in {"prose": [prose], "code": [file for file in files if file.stat().st_size < 30_000]}.items():
        text = "".join(path.read_text(encoding="utf-8") for path in paths)
        (work / f"{name}.txt").write_text(text[:-HELD_OUT], encoding="utf-8")
        (work / f"{name}_held_out.txt").write_text(text[-HELD_OUT:], encoding="utf-8")


def kept_run(folder: Path, config: Path, settings: dict[str, Any]) -> Run:
    """Its `seconds` are those from the launch to the end of the first step, which compiles."""
    done, resolved = folder.with_name(f"{folder.name}.json"), dump_config(load_config(config, settings))
    if not done.exists() or json.loads(done.read_text())["settings"] != resolved:
        shutil.rmtree(folder, ignore_errors=True)
        command = training_command(config, folder, settings | {"generation.sample_after_training": False})
        launched, run = time.time(), watch(command, folder.with_name("last.log"), folder / "metrics.jsonl")
        start_up = (folder / "config.json").stat().st_mtime - launched + run.records[0]["step_seconds"]
        done.write_text(json.dumps({"settings": resolved, "seconds": start_up}))
    return Run(list(read_metrics(folder)), json.loads(done.read_text())["seconds"], math.nan)


def training_seconds(run: Run, until: float = math.inf) -> float:
    """Without the first step, which compiles."""
    return sum(
        record["step_seconds"] for record in run.records if "step_seconds" in record and 1 < record["step"] <= until
    )


@dataclass(frozen=True)
class Trial:
    work: Path
    size: str
    model: str
    optimizer: str = "Muon"
    rate: float = FIRST_RATE
    corpus: str = "prose"
    seed: int = 0
    changed_part: str | None = None

    @property
    def folder(self) -> Path:
        words = self.size, self.model, self.optimizer, self.rate, self.corpus, self.seed, self.changed_part
        return self.work / "_".join(map(str, words)).replace(", ", "_").replace(" ", "_")

    def keys(self) -> dict[str, Any]:
        model = SIZES[self.size].model(self.model)
        if self.changed_part:
            model["gating"][self.changed_part] = not getattr(settings_of(model).gating, self.changed_part)
        return model

    def run(self) -> Run:
        steps, texts = SIZES[self.size].steps, {"type": "TextDataLoader", "source": "local_text"}
        schedule = {"type": "PolynomialWithWarmUpLR", "learning_rate": self.rate, "lr_end": self.rate / 20, "power": 1}
        settings = {
            **{"seed": self.seed, "model.model_config": self.keys(), "eval_step_interval": -1},
            "train_dataset.data_loader": texts | {"path": f"{self.work}/{self.corpus}.txt", "train_split_ratio": 1},
            "eval_dataset.data_loader": texts | {"path": f"{self.work}/{self.corpus}_held_out.txt"},
            "runner_config": {"batch_size": ROWS, "max_steps": steps},
            "optimizer": {"type": self.optimizer, "betas": [0.9, 0.95], "weight_decay": 0.1},
            "lr_schedule": schedule | {"warmup_ratio": 0.1},
            "runner_wrapper.use_clip_grad": True,
            "callbacks.CheckpointMonitor.save_checkpoint_steps": steps,
        }
        return kept_run(self.folder, CONFIGS / "base/small.yaml", settings)

    def bits(self) -> float:
        loss = [*filter(is_validation, self.run().records)][-1]["loss"]
        return math.inf if loss is None else loss / math.log(2)

    def bits_at_16_lengths(self) -> float:
        """The same text, with the state carried through windows of 16 times the training length."""
        if not (kept := self.folder / "long.json").exists():
            text = self.work / f"{self.corpus}_held_out.txt"
            command = dragon("eval", self.folder, "--text", text, "--window", 16 * LENGTH, "--json")
            kept.write_bytes(subprocess.check_output(list(map(str, command))))
        return json.loads(kept.read_text())["bits_per_byte"]

    def tuned(self) -> "Trial":
        """Doubles or halves the rate until both neighbours are worse."""
        for factor in (0.5, 2):
            if (neighbour := replace(self, rate=self.rate * factor)).bits() < self.bits():
                return neighbour.tuned()
        return self


def best(work: Path, size: str, model: str) -> Trial:
    """On prose, with seed 0. At the large size both optimizers start from their small rates, and the better goes on."""
    small = [Trial(work, "small", model, optimizer).tuned() for optimizer in ("Muon", "AdamW")]
    return min((replace(trial, size=size) for trial in small), key=Trial.bits).tuned()


def over_seeds(trial: Trial) -> str:
    bits = [replace(trial, seed=seed).bits() for seed in (SEEDS if trial.size == "small" else SEEDS[:1])]
    return f"{statistics.mean(bits):.3f}" + (f" ± {statistics.stdev(bits):.3f}" if bits[1:] else "")


def row(*cells: Any) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*cells: str) -> None:
    print()
    row(*cells)
    row(*["---"] * len(cells))


def models_table(work: Path) -> None:
    header("Model", "Parameters", "Optimizer, rate", "TFLOP", "Seconds", "Prose", "Code", "At 16 x the length")
    for size, shape in SIZES.items():
        for model in MODELS:
            trial = best(work, size, model)
            work_done = flops(trial.keys()) * shape.steps * ROWS * LENGTH / 1e12
            row(
                *(model, f"{parameters(trial.keys()):,}", f"{trial.optimizer}, {trial.rate:g}", f"{work_done:.2f}"),
                f"{training_seconds(trial.run()):.0f}",
                *(over_seeds(replace(trial, corpus=corpus)) for corpus in CORPORA),
                f"{trial.bits_at_16_lengths() - trial.bits():+.3f}" if model.endswith("BDH") else "",
            )
    header("Small model, prose, seed 0", "AdamW", "Muon")
    for model in MODELS:
        row(model, *(f"{Trial(work, 'small', model, name).tuned().bits():.3f}" for name in ("AdamW", "Muon")))


def parts_table(work: Path) -> None:
    """The convolution's gain is within the small size's noise, so it is measured at the large one too."""
    header("Gated BDH", "Size", "Prose", "Code", "Seconds")
    for size, parts in {"small": PARTS, "large": ("convolution",)}.items():
        for part in (None, *parts):
            trial = replace(best(work, size, "Gated BDH"), changed_part=part)
            name = f"`{part}: {json.dumps(trial.keys()['gating'][part])}`" if part else "The default"
            bits = [f"{replace(trial, corpus=corpus).bits():.3f}" for corpus in CORPORA]
            row(name, size, *bits, f"{training_seconds(trial.run()):.1f}")


def race_table(work: Path) -> None:
    """`make train` against a plain recipe, and against its own model without the gates."""
    header("Recipe", "Last loss", "Step at the first's last loss", "Seconds to it", "With start-up", "Tokens a second")
    recipes = {
        "4 plain layers, AdamW": PLAIN_RECIPE,
        "3 plain layers, Muon": {"model.model_config": PLAIN},
        "3 gated layers, Muon": {},
    }
    target = None
    for index, (name, keys) in enumerate(recipes.items()):
        settings = keys | {"eval_step_interval": 10 if index else -1}
        run = kept_run(work / f"race_{index}", CONFIGS / "cpu/python_docs.yaml", settings)
        losses = {record["step"]: record["loss"] for record in filter(is_validation, run.records)}
        last, speed = losses[max(losses)], f"{16 * 128 / run.step_seconds():,.0f}"
        target = target or last
        step = next((step for step, loss in losses.items() if loss <= target), None)
        seconds = training_seconds(run, step or 0)
        arrival = (step, f"{seconds:.1f}", f"{seconds + run.seconds:.1f}") if step else ("Never", "", "")
        row(name, f"{last:.3f}", *arrival, speed)


def recall_table(work: Path) -> None:
    header("Memory", f"Keys recalled, of {recall.TRIALS}")
    for name, model in recall.MODELS.items():
        shutil.rmtree(work / "recall", ignore_errors=True)
        row(name, recall.recalled(model, work / "recall"))


def main() -> None:
    tables = {"parts": parts_table, "race": race_table, "recall": recall_table, "models": models_table}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prose", type=Path)
    parser.add_argument("--work", type=Path, default=Path("output/quality"))
    parser.add_argument("--tables", nargs="+", choices=tables, default=list(tables))
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    write_corpora(arguments.prose, arguments.work)
    for name in arguments.tables:
        tables[name](arguments.work.resolve())


if __name__ == "__main__":
    main()
