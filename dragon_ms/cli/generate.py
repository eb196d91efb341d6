"""`dragon generate`: continue prompts."""

import argparse
import json
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dragon_ms.cli.arguments import add_model_arguments, on_device
from dragon_ms.errors import DragonError

if TYPE_CHECKING:
    from dragon_ms.config.generation import GenerationSettings

_KEYS: dict[str, tuple[type, str]] = {
    "max_tokens": (int, "new tokens (default 256); a negative number removes the limit"),
    "max_chars": (int, "new characters; the text then goes on past the end of a document"),
    "temperature": (float, "divides the logits (default 1); 0 is greedy"),
    "top_k": (int, "sample among this many likeliest tokens; 1 is greedy, and 0 keeps all"),
    "top_p": (float, "sample among the likeliest tokens that together have this probability"),
    "seed": (int, "the same seed gives the same text (default 0)"),
    "output_format": (str, "auto, decoded_text or token_ids"),
}
_OTHER_SPELLINGS = {
    "max_tokens": ("--max-new-tokens", "--max_new_tokens", "--num-tokens-to-generate", "--n-predict", "-n"),
    "temperature": ("--temp",),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--prompt", action="append", default=[], metavar="TEXT", help="repeat it for a batch")
    parser.add_argument("--prompt-file", type=Path, metavar="FILE", help="one prompt a line")
    for key, (kind, summary) in _KEYS.items():
        flags = dict.fromkeys([f"--{key.replace('_', '-')}", f"--{key}", *_OTHER_SPELLINGS.get(key, ())])
        parser.add_argument(*flags, type=kind, metavar="F" if kind is str else "N", help=summary)
    parser.add_argument("--greedy", action="store_true", help="always take the likeliest token")
    parser.add_argument(
        "--context",
        choices=("auto", "infinite", "bounded", "sliding"),
        help="how much of the past a token sees (default auto: bounded, unless the model's memory decays)",
    )
    parser.add_argument("--window", type=int, metavar="N", help="see only the last N tokens; 0 means seq_length")
    parser.add_argument("--tokenizer", metavar="byte|PATH", help="read and write text with this, not the model's own")
    parser.add_argument("--batch-size", type=int, default=32, metavar="N", help="prompts at a time (default 32)")
    parser.add_argument("--json", action="store_true", help="print a JSON object for each prompt")


def run(args: argparse.Namespace) -> None:
    settings = _settings(args)
    with on_device(args):
        _generate(args, settings)


def _generate(args: argparse.Namespace, settings: "GenerationSettings") -> None:
    from dragon_ms.checkpoint import open_model
    from dragon_ms.data import read_text
    from dragon_ms.inference.generation import Generator, printable, show_texts
    from dragon_ms.inference.loading import instantiate

    texts = [*args.prompt, *(re.findall(r"[^\r\n]+", read_text(args.prompt_file)) if args.prompt_file else ())]
    if not texts:
        raise DragonError("There is no prompt. Add --prompt TEXT, or --prompt-file with one prompt a line.")
    stored = open_model(args.model)
    generator = Generator.of(stored, settings)
    prompts = [generator.encode(text) for text in texts]
    model = instantiate(stored)
    if args.json:
        for prompt, text in zip(texts, generator.complete(model, prompts, args.batch_size), strict=True):
            print(json.dumps({"prompt": prompt, "text": text}))
    elif len(prompts) > 1:
        show_texts(generator.complete(model, prompts, args.batch_size))
    else:
        try:
            for _, piece in generator.stream(model, prompts):
                print(printable(piece, sys.stdout.encoding), end="", flush=True)
        finally:
            print()


def _settings(args: argparse.Namespace) -> "GenerationSettings":
    from dragon_ms.config.generation import GenerationSettings
    from dragon_ms.config.loader.errors import validate

    if args.batch_size < 1:
        raise DragonError(f"--batch-size is {args.batch_size}, but must be at least 1.")
    given: dict[str, Any] = {key: getattr(args, key) for key in _KEYS if getattr(args, key) is not None}
    if given.get("max_tokens", 0) < 0:
        given["max_tokens"] = None
    if args.greedy:
        given["do_sample"] = False
    if args.context == "infinite" and args.window is not None:
        raise DragonError("--context infinite has no window. Leave out one of the two flags.")
    if args.context or args.window is not None:
        given["context_strategy"] = {"type": args.context or "sliding", "window": args.window or 0}
    if args.tokenizer:
        tokenizer = {"type": "byte"} if args.tokenizer == "byte" else {"vocab_path": args.tokenizer}
        given["prompt_tokenizer"] = given["decode_tokenizer"] = tokenizer
    return validate(GenerationSettings, given)
