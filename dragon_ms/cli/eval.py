"""`dragon eval`: a model's loss, perplexity and bits a byte."""

import argparse
import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from dragon_ms.cli.arguments import add_model_arguments, on_device
from dragon_ms.cli.text_input import add_input_arguments, noting_unused_flags, read_input_arguments
from dragon_ms.errors import DragonError

if TYPE_CHECKING:
    from dragon_ms.checkpoint import StoredModel
    from dragon_ms.inference.evaluation import Evaluation


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    add("--text", dest="input", action="append", type=Path, metavar="FILE", help="score this, not the validation data")
    add("--window", type=int, metavar="N", help="tokens in a window of the text (default: seq_length)")
    add("--carry-state", action="store_true", help="carry the state through the whole text")
    add("--append-eod", action="store_true", help="end each document of the text with the tokenizer's EOS")
    add("--json", action="store_true", help="print one JSON object")
    add_input_arguments(parser, required=False)


def run(args: argparse.Namespace) -> None:
    if not args.input and (flags := _text_flags_given(args)):
        raise DragonError(f"{' and '.join(flags)} can apply to a text only; add --text FILE.")
    if args.window is not None and args.window < 1:
        raise DragonError(f"--window is {args.window}, but must be at least 1.")

    from dragon_ms.checkpoint import open_model
    from dragon_ms.inference.evaluation import evaluate_run

    with on_device(args):
        stored = open_model(args.model)
        result = _evaluate_text(stored, args) if args.input else evaluate_run(stored)
    print(json.dumps(result.figures()) if args.json else result)


def _text_flags_given(args: argparse.Namespace) -> list[str]:
    parser = argparse.ArgumentParser()
    add_input_arguments(parser, required=False)
    defaults = vars(parser.parse_args([])) | {"window": None, "carry_state": False, "append_eod": False}
    return [f"--{name.replace('_', '-')}" for name, default in defaults.items() if getattr(args, name) != default]


def _evaluate_text(stored: "StoredModel", args: argparse.Namespace) -> "Evaluation":
    from dragon_ms.data.ingest.documents import read_chunks
    from dragon_ms.inference.evaluation import evaluate_text
    from dragon_ms.inference.loading import tokenizer_of

    files, options, rules = read_input_arguments(args)
    if args.append_eod:
        rules = replace(rules, eod=tokenizer_of(stored).eos_id)
        if rules.eod is None:
            raise DragonError(f"--append-eod needs an end token, and the tokenizer of {args.model} has none.")
    chunks = noting_unused_flags(read_chunks(files, options, rules), args)
    name = ", ".join(map(str, args.input))
    return evaluate_text(stored, name, chunks, rules, args.window, args.carry_state, args.max_text_loss)
