"""BDH beside the Transformer of equal size, on the same text, batches and optimizer.

    python benchmarks/baseline.py tinyshakespeare.txt --steps 300

Losses need no quiet machine; tokens a second do.
"""

import argparse
from pathlib import Path

from runs import train
from workloads import BASE_CONFIG, SHAPES

from dragon_ms.config import load_config
from dragon_ms.model.weights import parameter_count

CONFIGS = {"BDH": BASE_CONFIG, "Transformer": BASE_CONFIG.parents[1] / "baseline" / "transformer.yaml"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--models", nargs="+", choices=CONFIGS, default=list(CONFIGS))
    arguments = parser.parse_args()
    shape = SHAPES["small"]
    settings = shape.overrides(arguments.text.resolve())
    settings |= {"model.model_config": {"vocab_size": 256}, "runner_config.max_steps": arguments.steps}
    for name in arguments.models:
        run = train(CONFIGS[name], settings)
        parameters = parameter_count(load_config(CONFIGS[name], settings).model_settings)
        losses = ", ".join(f"{r['loss']:.3f} at step {r['step']}" for r in run.records if r["split"] == "valid")
        speed = shape.batch * shape.length / run.step_seconds()
        print(
            f"{name}: {parameters:,} parameters, {speed:.0f} tokens a second, {run.peak_mb:.0f} MB; {losses}",
            flush=True,
        )


if __name__ == "__main__":
    main()
