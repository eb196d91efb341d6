"""Trains with each memory, as a user would: the same 300 steps on a text, or long samples under TBPTT.

    python benchmarks/memories_training.py learning tinyshakespeare.txt
    python benchmarks/memories_training.py tbptt tinyshakespeare.txt

Run it on a machine that does nothing else.
"""

import argparse
from pathlib import Path
from typing import Any

import runs

from dragon_ms.config import load_config
from dragon_ms.model.weights import parameter_count

CONFIGS = Path(__file__).parents[1] / "configs" / "memories"
MEMORIES = ("linear_attention", "rwkv8", "mamba1", "mamba2", "mamba3")
CHUNK, LENGTHS = 512, (2048, 20480)


def train(memory: str, text: Path, changes: dict[str, Any]) -> runs.Run:
    settings = {
        "train_dataset.data_loader": {"source": "local_text", "path": str(text)},
        "generation.sample_after_training": False,
        **changes,
    }
    return runs.train(CONFIGS / f"{memory}.yaml", settings)


def learning(memory: str, text: Path) -> str:
    config, run = load_config(CONFIGS / f"{memory}.yaml"), train(memory, text, {})
    settings = config.model_settings.replace(vocab_size=256)
    loss = [record["loss"] for record in run.records if record["split"] == "valid"][-1]
    rate = config.global_batch_size * settings.seq_length / run.step_seconds()
    return f"{parameter_count(settings):,} parameters, validation loss {loss:.3f}, {rate:,.0f} tokens a second"


def tbptt(memory: str, text: Path) -> str:
    job = {"training.tbptt_chunk_size": CHUNK, "runner_config": {"batch_size": 1, "max_steps": 2}, "do_eval": False}
    short, long = (train(memory, text, job | {"model.model_config.seq_length": length}) for length in LENGTHS)
    return f"{short.peak_mb:.0f} MB at {LENGTHS[0]:,} tokens and {long.peak_mb:.0f} MB at {LENGTHS[1]:,}"


def main() -> None:
    tables = {"learning": learning, "tbptt": tbptt}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", choices=tables)
    parser.add_argument("text", type=Path, help="the text to train on; the published figures use Tiny Shakespeare")
    parser.add_argument("--memories", nargs="+", choices=MEMORIES, default=MEMORIES)
    arguments = parser.parse_args()
    for memory in arguments.memories:
        print(f"{memory}: {tables[arguments.table](memory, arguments.text.resolve())}", flush=True)


if __name__ == "__main__":
    main()
