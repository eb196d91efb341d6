"""Low-bit models beside float32: the packed export and its decoding, and training's speed and peak memory.

    python benchmarks/low_bit.py tinyshakespeare.txt decode
    python benchmarks/low_bit.py tinyshakespeare.txt train

Run it on a machine that does nothing else.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import runs
from workloads import BASE_CONFIG, SHAPES

import dragon_ms
from dragon_ms.checkpoint import StoredModel, write_export
from dragon_ms.checkpoint.tensors import LazyTensor, stored_whole
from dragon_ms.inference.decoding import prefill

B158 = {"enable": True, "protocol": "bitnet_b158"}
INTEGER = {**B158, "training_mode": "train_kernel_exp"}
EXPORTS = {
    "float32": {},
    "ternary": {**B158, "decoder_x_mode": "ternary158"},
    "bitnet_b158": B158,
    "bitnet_b158, train_kernel_exp": INTEGER,
}
TRAININGS = {
    "float32": {},
    "qat_ste": B158,
    "train_kernel_exp": INTEGER,
    "quantized_cache_exp": {**INTEGER, "saved_activations": {"mode": "quantized_cache_exp"}},
    "quantized_cache_recompute_exp": {**INTEGER, "saved_activations": {"mode": "quantized_cache_recompute_exp"}},
}
PROMPT_TOKENS, ROUNDS, TOKENS_A_ROUND = 64, 5, 16


def decode(text: Path, shape: str, scratch: Path) -> None:
    """Fresh weights, exported and loaded again. The models take turns, and all read the same text."""
    tokens = list(text.read_bytes()[: PROMPT_TOKENS + ROUNDS * TOKENS_A_ROUND])
    steppers, notes = {}, {}
    for name, quant in EXPORTS.items():
        overrides = SHAPES[shape].overrides(text) | {"model.model_config.quant": quant}
        model = dragon_ms.build_model(dragon_ms.load_config(BASE_CONFIG, overrides).model_settings)
        tensors = {key: LazyTensor.of(weight) for key, weight in model.export_weights().items()}
        write_export(StoredModel(scratch, model.settings, stored_whole(scratch, tensors)), scratch / name)
        loaded, prompt = dragon_ms.load(scratch / name), np.array([tokens[:PROMPT_TOKENS]])
        difference = np.abs(loaded(prompt)[0].asnumpy() - model(prompt)[0].asnumpy()).max()
        size = (scratch / name / "model.safetensors").stat().st_size
        notes[name] = f"{size / 1e6:.2f} MB; logits within {difference:.1g} of the training model's"
        steppers[name] = loaded.stepper(prefill(loaded, prompt.tolist())[1])

    seconds: dict[str, list[float]] = {name: [] for name in steppers}
    for turn in np.reshape(tokens[PROMPT_TOKENS:], (ROUNDS, TOKENS_A_ROUND, 1)):
        for name, stepper in steppers.items():
            start = time.perf_counter()
            for token in turn:
                stepper.step(token)
            seconds[name].append((time.perf_counter() - start) / TOKENS_A_ROUND)
    rates = {name: 1 / statistics.median(times) for name, times in seconds.items()}
    for name, rate in rates.items():
        print(f"{name}: {rate:.1f} tokens a second, {rate / rates['float32']:.2f} times; {notes[name]}", flush=True)


def train(text: Path, shape: str, scratch: Path) -> None:
    """The real trainer from fresh weights, in a process for each setting. The peak is the resident set's."""
    tokens = SHAPES[shape].batch * SHAPES[shape].length
    settings = SHAPES[shape].overrides(text) | {"runner_config.max_steps": 3, "do_eval": False}
    for name, quant in TRAININGS.items():
        run = runs.train(BASE_CONFIG, settings | {"model.model_config.quant": quant})
        print(f"{name}: {tokens / run.step_seconds():.0f} tokens a second, {run.peak_mb:.0f} MB", flush=True)


def main() -> None:
    parts = {"decode": (decode, "paper"), "train": (train, "small")}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--shape", choices=SHAPES, help="default: paper to decode, small to train")
    arguments = parser.parse_args()
    part, shape = parts[arguments.part]  # one at a time: a child's peak memory is at least its parent's
    with tempfile.TemporaryDirectory() as scratch:
        part(arguments.text.resolve(), arguments.shape or shape, Path(scratch))


if __name__ == "__main__":
    main()
