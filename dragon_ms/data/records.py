"""Cuts a text, JSON Lines, CSV or Parquet file into records, never holding more than a few."""

import csv
import itertools
import json
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any, Literal, NamedTuple

from dragon_ms.data.input_files import Format, InputFile, format_of_name
from dragon_ms.errors import DataError

PIECE_CHARS = 1 << 18

_DELIMITERS = ",;\t|"
_TITLE_LINES = 20
_LONGEST_RECORD = 1 << 28
_THROUGH_LAST_WORD = re.compile(r".*\S(?= )", re.DOTALL)
_BETWEEN_ITEMS = re.compile(r"[\s,]*")


@dataclass(frozen=True)
class ReadOptions:
    format: Format | None = None
    """Unset: what the file's name or first bytes say."""
    documents: Literal["files", "lines", "paragraphs"] = "files"
    encoding: str | None = None
    normalize_newlines: bool = False

    def normalizes_records(self, file_format: Format | None) -> bool:
        """Whether line ends are changed in each parsed record. In text and CSV, reading the file has done it."""
        return self.normalize_newlines and file_format in ("jsonl", "parquet")


class Record(NamedTuple):
    line: int
    """Where it starts; in Parquet, its row."""
    content: Any
    """Text, a line of JSON that is still to be parsed, a mapping, or the DataError of a broken record."""
    continues: bool = False
    """Whether this is a further piece of the text before it."""
    ends: bool = True
    """Whether it is the last piece."""

    @property
    def is_whole(self) -> bool:
        return self.ends and not self.continues


def format_of(file: InputFile, options: ReadOptions) -> Format:
    if named := options.format or format_of_name(file.path):
        return named
    if file.head.startswith(b"PAR1"):
        return "parquet"
    return "jsonl" if re.match(r'\s*\{\s*"[^"\n]*"\s*:', file.text_head()) else "text"


def read_records(file: InputFile, options: ReadOptions, fields: Sequence[str]) -> Iterator[Record]:
    """The records of `file`. Those of a table hold only `fields`."""
    file_format = format_of(file, options)
    if file_format == "parquet":
        return _parquet_rows(file, fields)
    if file_format == "csv":
        return _csv_rows(file, file.text(None if options.normalize_newlines else ""), fields)
    if file_format == "jsonl":
        return _json_values(file, file.text(None)) if _is_json_document(file) else _lines(file.text(None))
    if options.documents == "files":
        return _pieces(file.text(None if options.normalize_newlines else ""))
    return _lines(file.text(None)) if options.documents == "lines" else _paragraphs(file.text(None))


def missing_field(name: str, present: Sequence[str]) -> str:
    keys = ", ".join(map(repr, present)) or "none"
    return f"there is no key {name!r}; the keys present are {keys}. Choose with --json-keys or text_fields."


def _pieces(text: IO[str]) -> Iterator[Record]:
    """One document in pieces, cut before a space that follows a word, where no token straddles the cut."""
    line, held, continues = 1, text.read(PIECE_CHARS), False
    while more := text.read(PIECE_CHARS):
        through_last_word = _THROUGH_LAST_WORD.match(held)
        cut = through_last_word.end() if through_last_word else held.rfind("\n") + 1 or len(held)
        yield Record(line, held[:cut], continues, ends=False)
        line, held, continues = line + held.count("\n", 0, cut), held[cut:] + more, True
    yield Record(line, held, continues)


def _lines(text: IO[str]) -> Iterator[Record]:
    for number, line in enumerate(text, 1):
        if content := line.lstrip("\ufeff").strip():  # joined files keep their marks
            yield Record(number, content)


def _paragraphs(text: IO[str]) -> Iterator[Record]:
    for blank, group in itertools.groupby(enumerate(text, 1), key=lambda numbered: numbered[1].isspace()):
        if not blank:
            numbers, lines = zip(*group, strict=True)
            yield Record(numbers[0], "".join(lines).rstrip("\n"))


def _is_json_document(file: InputFile) -> bool:
    """Whether the records are an array's items, or are spread over lines."""
    return bool(re.match(r"\s*(\[\s*(\{|\]\s*$)|\{[ \t]*[\r\n])", file.text_head()))


def _json_values(file: InputFile, text: IO[str]) -> Iterator[Record]:
    decoder, line = json.JSONDecoder(), 1
    held = text.read(PIECE_CHARS)
    in_array = held.lstrip().startswith("[")
    held, start = held.replace("[", " ", in_array), 0
    while True:
        begin = _BETWEEN_ITEMS.match(held, start).end()  # type: ignore[union-attr]
        line, start = line + held.count("\n", start, begin), begin
        if in_array and held.startswith("]", start):
            in_array, start = False, start + 1
            continue
        try:
            value, end = decoder.raw_decode(held, start)
            content = value if isinstance(value, dict) else json.dumps(value)
        except json.JSONDecodeError as error:
            if len(held) < _LONGEST_RECORD and (more := text.read(max(PIECE_CHARS, len(held) - start))):
                held, start = held[start:] + more, 0
                continue
            if start == len(held) and not in_array:
                return
            line += held.count("\n", start, error.pos)
            raise DataError(f"{file.path}, line {line}: broken JSON ({error.msg}). Mend the file there.") from None
        except (ValueError, RecursionError) as error:
            problem = "it is nested too deeply" if isinstance(error, RecursionError) else "a number is too long"
            raise DataError(f"{file.path}, line {line}: broken JSON ({problem}). Mend the file there.") from None
        yield Record(line, content)
        line, start = line + held.count("\n", start, end), end


def _csv_rows(file: InputFile, text: IO[str], fields: Sequence[str]) -> Iterator[Record]:
    csv.field_size_limit(_LONGEST_RECORD)
    top = list(itertools.islice(text, _TITLE_LINES))
    if not any(map(str.strip, top)):
        return
    header_line, delimiter, header = _find_header(file, top, fields)
    columns = {name: _column(file, header, name) for name in fields}
    # A header typed as "id, text" says that the space belongs to the separator, and not to the cell.
    is_spaced = top[header_line - 1].count(f"{delimiter} ") >= len(header) - 1 > 0
    lines = itertools.chain(top[header_line:], text)
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    while True:
        line = header_line + rows.line_num + 1
        try:
            cells = next(rows)
        except StopIteration:
            return
        except csv.Error as error:
            yield Record(line, DataError(f'broken CSV ({error}). Quote the cell, and write its quotes as "".'))
            continue
        if not any(map(str.strip, cells)) or (len(header) > 1 and cells == header):
            continue
        if any(cells[len(header) :]) or len(cells) <= max(columns.values()):
            problem = f"{len(cells)} cells under a header of {len(header)}. Quote any cell that holds {delimiter!r}."
            yield Record(line, DataError(problem))
        else:
            yield Record(line, {name: cells[column] for name, column in columns.items()})


def _find_header(file: InputFile, top: list[str], fields: Sequence[str]) -> tuple[int, str, list[str]]:
    """The first line that names all the fields, under any delimiter: its number, the delimiter and its cells."""
    delimiters = "\t" + _DELIMITERS if ".tsv" in file.path.name.lower() else _DELIMITERS
    wanted = set(map(_plain, fields))
    readings = [
        (number, delimiter, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
        for number, line in enumerate(top, 1)
        for delimiter in delimiters
        if line.strip()
    ]
    for number, delimiter, cells in readings:
        if wanted <= set(map(_plain, cells)):
            return number, delimiter, cells
    number, _, cells = max(readings[: len(delimiters)], key=lambda reading: len(reading[2]))
    absent = next(name for name in fields if _plain(name) not in map(_plain, cells))
    raise DataError(f"{file.path}, line {number}: {missing_field(absent, cells)}")


def _column(file: InputFile, header: list[str], name: str) -> int:
    exact = [column for column, cell in enumerate(header) if cell == name]
    columns = exact or [column for column, cell in enumerate(header) if _plain(cell) == _plain(name)]
    if len(columns) > 1:
        raise DataError(f"{file.path} has {len(columns)} columns named {name!r}. Rename all but one.")
    return columns[0]


def _plain(name: str) -> str:
    return name.strip().casefold()


def _parquet_rows(file: InputFile, fields: Sequence[str]) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    with tempfile.TemporaryFile() as copy:
        source: IO[bytes] = file.contents
        if file.is_compressed or not source.seekable():  # Parquet is read from its end
            shutil.copyfileobj(source, copy)
            source = copy
        try:
            table = pyarrow.parquet.ParquetFile(source, buffer_size=1 << 20)
            names = table.schema_arrow.names
            columns = [name if name in names else name.partition(".")[0] for name in fields]
            for name, column in zip(fields, columns, strict=True):
                if column not in names:
                    raise DataError(f"{file.path}: {missing_field(name, names)}")
            batches = table.iter_batches(batch_size=256, columns=sorted(set(columns)), use_threads=False)
            rows = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
            yield from itertools.starmap(Record, enumerate(rows, 1))
        except pyarrow.ArrowException as error:
            raise DataError(f"{file.path} is damaged or is not Parquet ({error}). Fetch it again.") from error
