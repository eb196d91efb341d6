"""The flags of Megatron's and MindFormers' preprocessing scripts, so that their command lines can be pasted."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from dragon_ms.errors import DragonError

if TYPE_CHECKING:
    from dragon_ms.data.tokenizers import Tokenizer

_PACING = ("--log-interval", "--partitions", "--chunk-size")
_REFUSED = {
    "--split-sentences": "prepares BERT's samples, and a language model reads whole documents; remove it",
    "--trust-remote-code": "would run a tokenizer's own code, which is never done; remove it, and the files are read",
    "--register_path": "would run a tokenizer's own code; name its files with --tokenizer PATH",
    "--auto_register": "would run a tokenizer's own code; name its files with --tokenizer PATH",
    "--add_bos_token": "is not supported: no token is put before a document; remove it",
    "--add_eos_token": "is spelt --append-eod here",
    "--eos_token": "takes the token's id here: --eod-id ID",
}


def add_megatron_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("as in Megatron's preprocess_data.py").add_argument
    add("--tokenizer-type", metavar="NAME", help="the files decide, but for BertWordPieceCase and ...LowerCase")
    add("--vocab-file", "--vocab", type=Path, metavar="FILE", help="a vocab.json, a vocab.txt or any other vocabulary")
    add("--merge-file", "--merges-file", type=Path, metavar="FILE", help="the merges.txt of --vocab-file")
    add("--dataset-impl", choices=["mmap"], help=argparse.SUPPRESS)
    add("--keep-sequential-samples", "--keep-newlines", action="store_true", help=argparse.SUPPRESS)  # always so
    add(*_PACING, type=int, help=argparse.SUPPRESS)  # they change no document
    for flag in _REFUSED:
        add(flag, dest=flag, nargs="?", const="True", default="False", help=argparse.SUPPRESS)


def megatron_tokenizer(args: argparse.Namespace) -> "Tokenizer | None":
    """The tokenizer that these flags name, where `--tokenizer` does not."""
    from dragon_ms.data.tokenizers import SpecialIds, load_tokenizer, pretrained
    from dragon_ms.data.tokenizers.loading import reading

    kind, vocabulary, merges = args.tokenizer_type or "", args.vocab_file, args.merge_file
    for flag, reason in _REFUSED.items():
        if getattr(args, flag).lower() != "false":
            raise DragonError(f"{flag} {reason}")
    if kind == "NullTokenizer":
        raise DragonError("for NullTokenizer, write --tokenizer pretokenized --vocab-size N --eod-id ID, with ID < N")
    if vocabulary and args.tokenizer:
        raise DragonError("--vocab-file and --tokenizer each name a vocabulary; keep one of them")
    if not vocabulary:
        if merges or (kind and not args.tokenizer):
            raise DragonError(f"{kind or '--merge-file'} needs its vocabulary: add --tokenizer PATH, or --vocab-file")
        return None
    for file in filter(None, (vocabulary, merges)):
        if not file.exists():
            raise DragonError(f"There is no file {file}. Check the path.")
    with reading(vocabulary):
        if kind.startswith("BertWordPiece"):
            return pretrained.load_word_pieces(vocabulary, lower_case=kind.endswith("LowerCase"))
        return pretrained.load_merges(vocabulary, merges, SpecialIds()) if merges else load_tokenizer(vocabulary)
