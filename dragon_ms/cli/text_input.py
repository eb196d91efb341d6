"""The arguments by which `preprocess` and `tokenizer` read text files."""

import argparse
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from dragon_ms.cli.argument_types import count, encoding

if TYPE_CHECKING:
    from dragon_ms.data.documents import Chunk, DocumentRules
    from dragon_ms.data.records import ReadOptions

__all__ = ["add_input_arguments", "count", "encoding", "noting_idle_flags", "read_input_arguments"]

logger = logging.getLogger(__name__)


def add_input_arguments(parser: argparse.ArgumentParser, *, required: bool) -> None:
    group = parser.add_argument_group("input", "Files may be compressed with gzip, zstd, bzip2 or xz.")
    add = group.add_argument
    add("--input", nargs="+", action="extend", type=Path, required=required, metavar="FILE", help="files or folders")
    add("--format", choices=("text", "jsonl", "csv", "parquet"), help="default: from each file's name")
    add("--json-keys", nargs="+", default=["text"], metavar="KEY", help="keys or columns of the text (default: text)")
    add("--field-separator", default="\n", metavar="TEXT", help="joins several keys (default: a newline)")
    add(
        "--documents",
        choices=("files", "lines", "paragraphs"),
        default="files",
        help="what a document is in plain text (default: each file, byte for byte)",
    )
    add("--encoding", type=encoding, help="of files without a byte-order mark (default: UTF-8)")
    add("--normalize-newlines", action="store_true", help="turn CRLF and CR into LF")
    add("--skip-bad", action="store_true", help="leave out broken records instead of stopping at the first")


def read_input_arguments(args: argparse.Namespace) -> tuple[list[Path], "ReadOptions", "DocumentRules"]:
    from dragon_ms.data.documents import DocumentRules
    from dragon_ms.data.input_files import list_files
    from dragon_ms.data.records import ReadOptions

    options = ReadOptions(args.format, args.documents, args.encoding, args.normalize_newlines)
    rules = DocumentRules(tuple(args.json_keys), args.field_separator, skip_bad=args.skip_bad)
    return list_files(args.input, args.format), options, rules


def noting_idle_flags(chunks: Iterable["Chunk"], args: argparse.Namespace) -> Iterator["Chunk"]:
    """Passes the chunks on, and warns of a flag that their format ignores. A pipe's is known only once it is read."""
    seen = set()
    for chunk in chunks:
        if chunk.format not in seen:
            seen.add(chunk.format)
            if chunk.format != "text" and args.documents != "files":
                logger.warning("--documents has no effect on %s, where each record is a document", chunk.path)
            if chunk.format == "text" and args.json_keys != ["text"]:
                logger.warning("--json-keys has no effect on %s, which is read as plain text; see --format", chunk.path)
        yield chunk
