"""The arguments by which `preprocess` and `tokenizer` read text files."""

import argparse
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from dragon_ms.cli.arguments import encoding, share
from dragon_ms.errors import DragonError

if TYPE_CHECKING:
    from dragon_ms.data.ingest.documents import Chunk, DocumentRules
    from dragon_ms.data.ingest.records import ReadOptions


def add_input_arguments(parser: argparse.ArgumentParser, *, required: bool) -> None:
    group = parser.add_argument_group("input", "Files may be compressed with gzip, zstd, bzip2 or xz.")
    add = group.add_argument
    add("--input", nargs="+", action="extend", type=Path, required=required, metavar="FILE", help="files or folders")
    add("--format", type=_format, choices=("text", "jsonl", "csv", "parquet"), help="default: from each file's name")
    add(
        "--json-keys",
        "--json-key",
        nargs="+",
        default=["text"],
        metavar="KEY",
        help="keys or columns of the text (default: text)",
    )
    add("--field-separator", default="\n", metavar="TEXT", help="joins several keys (default: a newline)")
    add(
        "--documents",
        choices=("files", "lines", "paragraphs"),
        default="files",
        help="what a document is in plain text (default: each file, byte for byte)",
    )
    add("--encoding", type=encoding, help="of files without a byte-order mark (default: UTF-8)")
    add("--normalize-newlines", action="store_true", help="turn CRLF and CR into LF")
    add("--quoting", action=argparse.BooleanOptionalAction, help="whether quotes enclose a table's cells, or are text")
    add("--skip-bad", action="store_true", help="leave out broken records instead of stopping at the first")
    add(
        "--max-text-loss",
        type=share,
        default=0.1,
        metavar="SHARE",
        help="refuse text of which the tokenizer loses or changes more than this (default: 0.1)",
    )


def _format(name: str) -> str:
    return {"txt": "text", "json": "jsonl", "ndjson": "jsonl", "tsv": "csv"}.get(name.lower(), name.lower())


def read_input_arguments(args: argparse.Namespace) -> tuple[list[Path], "ReadOptions", "DocumentRules"]:
    from dragon_ms.data.ingest.documents import DocumentRules
    from dragon_ms.data.ingest.records import ReadOptions
    from dragon_ms.files.input_files import list_files

    options = ReadOptions(args.format, args.documents, args.encoding, args.normalize_newlines, args.quoting)
    rules = DocumentRules(tuple(args.json_keys), args.field_separator, skip_bad=args.skip_bad)
    return list_files(args.input, args.format), options, rules


def noting_unused_flags(chunks: Iterable["Chunk"], args: argparse.Namespace) -> Iterator["Chunk"]:
    """Passes the chunks on, and refuses a flag that acts on none of them. A pipe's format shows only as it is read."""
    from dragon_ms.files.input_files import format_of_name

    has_keys, formats = args.json_keys != ["text"], set()
    for chunk in chunks:
        formats.add(chunk.format)
        if has_keys and chunk.format == "text" and (args.format or not format_of_name(chunk.path)):
            raise DragonError(f"--json-keys needs records, but {chunk.path} is read as plain text; see --format")
        yield chunk
    if has_keys and formats == {"text"}:
        raise DragonError("--json-keys needs records, but the input is plain text; remove it, or see --format")
    if args.quoting is not None and "csv" not in formats:
        raise DragonError("--quoting and --no-quoting are for CSV and TSV; remove the flag, or see --format")
    if args.documents == "paragraphs" and "text" not in formats:
        raise DragonError("--documents cuts plain text, but here each record is a document; remove it")
