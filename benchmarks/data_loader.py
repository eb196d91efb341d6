"""Times the Megatron loader beside MindFormers', and preprocessing at two sizes: python -m benchmarks.data_loader"""

import argparse
import json
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.data_peer import load_helpers, mindformers_loader
from dragon_ms.config import parse_config
from dragon_ms.data import open_data
from dragon_ms.data.megatron.indexed_writer import CorpusWriter

SEQ_LENGTH, BATCH_SIZE, VOCAB_SIZE = 8192, 8, 50_000
DOCUMENTS, MEAN_DOCUMENT = 50_000, 1000
READ_SECONDS, READ_ROUNDS = 1.0, 3

CACHED_START = """
import json, sys, time
started = time.perf_counter()
from dragon_ms.config import parse_config
from dragon_ms.data import open_data
open_data(parse_config(json.loads(sys.argv[1]))).train.batch(1_000_000)
print(time.perf_counter() - started)
"""
PREPROCESS = """
import re, sys, time
from dragon_ms.cli.main import main
import dragon_ms.data, rich.progress
started = time.perf_counter()
assert main(sys.argv[1:]) == 0
print(time.perf_counter() - started, re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def write_corpus(prefix, seed):
    rng = np.random.default_rng(seed)
    lengths = 1 + rng.exponential(MEAN_DOCUMENT, DOCUMENTS).astype(np.int64)
    with CorpusWriter(prefix, "uint16") as writer:
        writer.add_documents(rng.integers(VOCAB_SIZE, size=lengths.sum(), dtype=np.uint16), lengths)
    return str(prefix)


def job(blend, samples, cache):
    config = {"data_path": blend, "seq_length": SEQ_LENGTH, "seed": 1234, "eod": 1, "path_to_cache": str(cache)}
    loader = {"type": "BlendedMegatronDatasetDataLoader", "sizes": [samples, 0, 0], "config": config}
    return {
        "runner_config": {"batch_size": BATCH_SIZE},
        "model": {"model_config": {"seq_length": SEQ_LENGTH, "vocab_size": VOCAB_SIZE}},
        "train_dataset": {"data_loader": loader},
    }


def timed(function):
    started = time.perf_counter()
    return function(), time.perf_counter() - started


def samples_a_second(readers):
    """Each reader yields once a batch. They take turns, and the median round counts."""
    rates = {name: [] for name in readers}
    for _ in range(READ_ROUNDS):
        for name, reader in readers.items():
            batches = reader()
            next(batches)
            started, count = time.perf_counter(), 0
            while (seconds := time.perf_counter() - started) < READ_SECONDS:
                next(batches)
                count += BATCH_SIZE
            rates[name].append(count / seconds)
            batches.close()
    return {name: statistics.median(values) for name, values in rates.items()}


def compare_loaders(folder, samples):
    blend = ["3", write_corpus(folder / "web", 0), "7", write_corpus(folder / "code", 1)]
    ours, theirs = job(blend, samples, folder / "ours"), job(blend, samples, folder / "theirs")
    load_helpers()
    train, our_index = timed(lambda: open_data(parse_config(ours)).train)
    loader, their_index = timed(lambda: mindformers_loader(theirs["train_dataset"]["data_loader"]))
    os.sync()

    batched = loader.batch(BATCH_SIZE)

    def their_pipeline():
        iterator = batched.create_tuple_iterator(num_epochs=1, output_numpy=True)
        try:
            yield from iterator
        finally:
            iterator.stop()

    def their_dataset():
        for first in range(0, samples, BATCH_SIZE):
            rows = (loader.source[first + row] for row in range(BATCH_SIZE))
            yield [np.stack(column) for column in zip(*rows, strict=True)]

    def our_batches():
        yield from map(train.batch, range(1, sys.maxsize))

    assert np.array_equal(next(our_batches())["input_ids"], next(their_dataset())[0]), "the loaders disagree"
    rate = samples_a_second({"ours": our_batches, "pipeline": their_pipeline, "dataset": their_dataset})
    start = float(subprocess.check_output([sys.executable, "-c", CACHED_START, json.dumps(ours)]))
    print(f"{'':44}{'dragon_ms':>12}{'MindFormers':>13}{'ratio':>8}")
    for label, peer in (("its loader", "pipeline"), ("its dataset indexed directly", "dataset")):
        row = f"samples a second; {label}"
        print(f"{row:<46}{rate['ours']:>10,.0f}{rate[peer]:>13,.0f}{rate['ours'] / rate[peer]:>7.1f}x")
    row = f"seconds to index {samples:,} samples"
    print(f"{row:<46}{our_index:>10.2f}{their_index:>13.2f}{their_index / our_index:>7.1f}x")
    print(f"{'seconds to step 1,000,000, imports included':<46}{start:>10.2f}")


def scale_preprocessing(folder, megabytes):
    rng = np.random.default_rng(0)
    words = ["".join(rng.choice(list("abcdefghij"), rng.integers(2, 9))) for _ in range(2000)]
    block = "".join(json.dumps({"text": " ".join(rng.choice(words, 160))}) + "\n" for _ in range(1000))
    for size in (megabytes, 10 * megabytes):
        source = folder / "text.jsonl"
        with source.open("w") as file:
            file.writelines([block] * round(size * 1e6 / len(block)))
        os.sync()
        arguments = ["--input", source, "--output-prefix", folder / f"out{size}", "--append-eod", "--workers", "1"]
        output = subprocess.check_output([sys.executable, "-c", PREPROCESS, "preprocess", *arguments])
        seconds, peak_kib = map(float, output.split()[-2:])
        print(f"preprocess {size:>4} MB of JSON Lines: {seconds:.2f} s, peak {peak_kib / 1024:.0f} MiB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=10_000_000, help="samples to index")
    parser.add_argument("--megabytes", type=int, default=50, help="size of the smaller text to preprocess")
    args = parser.parse_args()
    logging.disable()
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(LOG_MF_PATH=folder, GLOG_v="3")
        compare_loaders(Path(folder), args.samples)
        scale_preprocessing(Path(folder), args.megabytes)


if __name__ == "__main__":
    main()
