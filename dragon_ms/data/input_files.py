"""Opens users' files as they come: compressed or not, with any byte-order mark."""

import bz2
import codecs
import gzip
import io
import logging
import lzma
import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, Literal

from dragon_ms.config.paths import expand_home
from dragon_ms.errors import DataError

logger = logging.getLogger(__name__)

Format = Literal["text", "jsonl", "csv", "parquet"]

_FORMAT_OF_SUFFIX: dict[str, Format] = {
    ".txt": "text",
    ".text": "text",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
    ".pq": "parquet",
}
_COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
_OUTPUT_SUFFIXES = (".bin", ".idx", ".partial", ".tokenizer")
_ENCODING_OF_MARK = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16's mark, which it starts with
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_HEAD_BYTES = 1 << 16


def _open_zstd(file: IO[bytes]) -> Any:
    import pyarrow  # unlike the zstandard package, it reports a truncated stream

    return pyarrow.CompressedInputStream(file, "zstd")


_DECOMPRESSOR_OF_MAGIC: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\x28\xb5\x2f\xfd": _open_zstd,
    b"\x50\x2a\x4d\x18": _open_zstd,  # the skippable frame that pzstd starts with
    b"\xfd7zXZ\0": lzma.open,
    **{b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)},
}


def format_of_name(path: str | Path) -> Format | None:
    path = Path(str(path).lower())
    return _FORMAT_OF_SUFFIX.get((path.with_suffix("") if path.suffix in _COMPRESSED_SUFFIXES else path).suffix)


class InputFile:
    """An open file's decompressed contents. `open_input` makes one."""

    def __init__(self, path: Path, stored: io.BufferedReader, contents: io.BufferedReader, encoding: str | None):
        self.path = path
        self.contents = contents
        self.is_compressed = contents is not stored
        self.head = contents.peek(_HEAD_BYTES)[:_HEAD_BYTES]
        self.encoding = _detect_encoding(self.head) or encoding or "utf-8"
        self._stored = stored

    def text(self, newline: str | None) -> IO[str]:
        """The contents as text. A byte that the encoding lacks becomes a lone surrogate."""
        self._text = io.TextIOWrapper(self.contents, self.encoding, "surrogateescape", newline)
        return self._text  # kept, because a wrapper that is collected closes the file

    def text_head(self) -> str:
        return self.head.decode(self.encoding, "replace")

    def stored_bytes_read(self) -> int:
        return self._stored.tell() if not self._stored.closed and self._stored.seekable() else 0


@contextmanager
def open_input(path: Path, encoding: str | None = None) -> Iterator[InputFile]:
    """Opens `path`, and turns a failure to read it into a DataError. A byte-order mark wins over `encoding`."""
    try:
        with ExitStack() as stack:
            stored = contents = stack.enter_context(_buffered(io.FileIO(path)))
            magic = stored.peek(10)
            if magic.startswith(b"PK\x03\x04"):
                raise DataError(f"{path} is a zip archive or an Office file. Unpack it, or save it as text or CSV.")
            for start, decompress in _DECOMPRESSOR_OF_MAGIC.items():
                if magic.startswith(start):
                    contents = stack.enter_context(_buffered(decompress(stored)))
            yield InputFile(path, stored, contents, encoding)
    except FileNotFoundError:
        raise _missing(path) from None
    except UnicodeError as error:
        raise DataError(f"{path} is not in the encoding that it claims ({error}). Save it as UTF-8.") from error
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if reason := getattr(error, "strerror", None):
            raise DataError(f"Cannot read {path}: {reason}.") from error
        raise DataError(f"{path} is truncated or damaged ({error}). Fetch it again.") from error


def read_text(path: str | Path) -> str:
    """A whole text file, line ends unchanged. Bytes that are not UTF-8 survive the byte tokenizer."""
    with open_input(expand_home(path)) as file:
        return file.text(newline="").read()


def list_files(paths: Iterable[str | Path], file_format: Format | None = None) -> list[Path]:
    """The files that `paths` name. A folder stands for the data files under it, sorted by path."""
    files = []
    for path in (expand_home(path) for path in paths):
        if not path.exists():
            raise _missing(path)
        files += _data_files(path, file_format) if path.is_dir() else [path]
    return files


def _data_files(folder: Path, file_format: Format | None) -> list[Path]:
    found = sorted(_walk(folder))
    formats = [format_of_name(file) for file in found]
    if file_format not in (None, "text") and file_format in formats:
        chosen = [file for file, named in zip(found, formats, strict=True) if named == file_format]
    elif file_format is None and set(formats) - {None, "text"}:
        chosen = [file for file, named in zip(found, formats, strict=True) if named]
    else:
        chosen = [file for file in found if not _is_binary(file)]
    if not chosen:
        raise DataError(f"The folder {folder} holds no {file_format or 'text, JSON Lines, CSV or Parquet'} files.")
    if left_out := sorted(set(found) - set(chosen)):
        names = ", ".join(str(file.relative_to(folder)) for file in left_out[:5])
        logger.warning("Leaving out %d files of other kinds in %s, such as %s", len(left_out), folder, names)
    return chosen


def _walk(folder: Path) -> Iterator[Path]:
    """Every file under `folder`, but for hidden ones and our own outputs."""

    def wanted(name: str) -> bool:
        return not name.startswith(".") and not name.endswith(_OUTPUT_SUFFIXES)

    def fail(error: OSError) -> None:
        raise DataError(f"Cannot read the folder {error.filename}: {error.strerror}.")

    seen = set()
    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        seen.add(Path(parent).resolve())
        folders[:] = sorted(name for name in folders if wanted(name) and Path(parent, name).resolve() not in seen)
        yield from (Path(parent, name) for name in names if wanted(name))


def _buffered(stream: Any) -> io.BufferedReader:
    return io.BufferedReader(stream, _HEAD_BYTES)


def _is_binary(path: Path) -> bool:
    with open_input(path) as file:
        return "\0" in file.text_head()


def _detect_encoding(head: bytes) -> str | None:
    for mark, encoding in _ENCODING_OF_MARK.items():
        if head.startswith(mark):
            return encoding
    # Without its mark, UTF-16 shows in zero bytes that are all even or all odd.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(len(head) / 20, 10 * min(even, odd), 1):
        return "utf-16-be" if even > odd else "utf-16-le"
    return None


def _missing(path: Path) -> DataError:
    start = "" if path.is_absolute() else f" (looked for from {Path.cwd()})"
    return DataError(f"There is no file or folder {path}{start}. Check the path.")
