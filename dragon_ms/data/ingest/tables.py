"""The rows of CSV and TSV files, as spreadsheets, libraries and scripts write them."""

import csv
import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from dragon_ms.errors import DataError

_DELIMITERS = ",;\t|"
_TITLE_LINES = 20
_LONGEST_CELL = 1 << 28
_SAMPLE_LINES = 1000

Row = tuple[int, list[str] | DataError]
"""The line at which it starts, and its cells."""


def missing_field(name: str, present: Sequence[str]) -> str:
    keys = ", ".join(map(repr, present)) or "none"
    return f"there is no key {name!r}; the keys present are {keys}. Choose with --json-keys or text_fields."


def table_rows(
    path: Path, text: Iterator[str], fields: Sequence[str]
) -> Iterator[tuple[int, dict[str, str] | DataError]]:
    """Each row's line, with its `fields` or with what is wrong with it."""
    csv.field_size_limit(_LONGEST_CELL)
    top = list(itertools.islice(text, _TITLE_LINES))
    if not any(map(str.strip, top)):
        return
    suffixes = [suffix.lower() for suffix in path.suffixes]
    has_tabs = ".tsv" in suffixes or ".tab" in suffixes
    header_line, delimiter, header = _find_header(path, top, fields, "\t" * has_tabs + _DELIMITERS)
    columns = {name: _column(path, header, name) for name in fields}
    lines, written_header = itertools.chain(top[header_line:], text), top[header_line - 1]
    if delimiter == "\t" and ".csv" not in suffixes and '"' not in written_header:
        rows = _tab_rows(lines, header_line + 1, len(header))
    else:
        # A header typed as "id, text" says that the space belongs to the separator, and not to the cell.
        is_spaced = written_header.count(f"{delimiter} ") >= len(header) - 1 > 0
        rows = _quoted_rows(lines, header_line + 1, delimiter, is_spaced)
    for line, cells in rows:
        if isinstance(cells, DataError):
            yield line, cells
        elif not any(map(str.strip, cells)) or (len(header) > 1 and _is_header(cells, header)):
            continue
        elif any(cells[len(header) :]) or len(cells) <= max(columns.values()):
            fix = f"Quote any cell that holds {delimiter!r}."
            if len(cells) < len(header):
                fix = f"Complete or remove the row, which starts {cells[0][:20]!r}."
            elif delimiter == "\t":
                fix = "In plain TSV, a cell holds no tab. For such text, use CSV or JSON Lines."
            yield line, DataError(f"{len(cells)} cells under a header of {len(header)}. {fix}")
        else:
            yield line, {name: cells[column] for name, column in columns.items()}


def _is_header(cells: list[str], header: list[str]) -> bool:
    """Joined files repeat it, each with its byte-order mark."""
    return [cells[0].removeprefix("\ufeff"), *cells[1:]] == header


def _quoted_rows(lines: Iterator[str], line: int, delimiter: str, is_spaced: bool = False) -> Iterator[Row]:
    """A broken row costs its first line alone, however many more its open quote has taken in."""
    taken: list[str] = []
    again: deque[str] = deque()

    def take() -> str:
        taken.append(again.popleft() if again else next(lines, ""))
        return taken[-1]

    while True:
        try:
            for cells in csv.reader(iter(take, ""), delimiter=delimiter, skipinitialspace=is_spaced, strict=True):
                yield line, cells
                line += len(taken)
                taken.clear()
            return
        except csv.Error as error:
            yield line, DataError(f'broken CSV ({error}). Quote the cell, and write its quotes as "".')
            line += 1
            again.extendleft(reversed(taken[1:]))
            taken.clear()


def _tab_rows(lines: Iterator[str], first_line: int, width: int) -> Iterator[Row]:
    """Plain TSV has no quoting, but spreadsheets and pandas use CSV's. Up to the first quote, both read alike."""
    for line, text in enumerate(lines, first_line):
        if '"' in text:
            sample = [text, *itertools.islice(lines, _SAMPLE_LINES)]
            rest = itertools.chain(sample, lines)
            is_quoted = _shows_quoting(sample, width)
            yield from _quoted_rows(rest, line, "\t") if is_quoted else enumerate(map(_split_at_tabs, rest), line)
            return
        yield line, _split_at_tabs(text)


def _split_at_tabs(line: str) -> list[str]:
    return line.rstrip("\r\n").split("\t")


def _shows_quoting(sample: list[str], width: int) -> bool:
    """Whether a writer that quotes could have written these lines, and a plain one hardly."""
    rows, is_needed = [*_quoted_rows(iter(sample), 0, "\t"), (len(sample), [])], False
    for (start, cells), (end, _) in itertools.pairwise(rows):
        if isinstance(cells, DataError):
            ends_in_cell = len(sample) > _SAMPLE_LINES and start > _SAMPLE_LINES // 2
            return is_needed and ends_in_cell
        written = sample[start:end]
        if any('"' in cell and cell.replace('"', '""') not in "".join(written) for cell in cells):
            return False
        is_ragged = any(len(_split_at_tabs(line)) != width for line in written if line.strip())
        is_needed |= len(cells) == width and (is_ragged or any('"' in cell for cell in cells))
    return is_needed


def _find_header(path: Path, top: list[str], fields: Sequence[str], delimiters: str) -> tuple[int, str, list[str]]:
    """The first line that names all the fields, under any delimiter: its number, the delimiter and its cells."""
    wanted = set(map(_plain, fields))
    first: list[tuple[int, list[str]]] = []
    for number, delimiter, cells in _readings(top, delimiters):
        if wanted <= set(map(_plain, cells)):
            return number, delimiter, cells
        if len(first) < len(delimiters):
            first.append((number, cells))
    number, cells = max(first, key=lambda reading: len(reading[1]))
    absent = next(name for name in fields if _plain(name) not in map(_plain, cells))
    raise DataError(f"{path}, line {number}: {missing_field(absent, cells)}")


def _readings(top: Iterable[str], delimiters: str) -> Iterator[tuple[int, str, list[str]]]:
    for number, line in enumerate(top, 1):
        for delimiter in delimiters if line.strip() else ():
            yield number, delimiter, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))


def _column(path: Path, header: list[str], name: str) -> int:
    exact = [column for column, cell in enumerate(header) if cell == name]
    columns = exact or [column for column, cell in enumerate(header) if _plain(cell) == _plain(name)]
    if len(columns) > 1:
        raise DataError(f"{path} has {len(columns)} columns named {name!r}. Rename all but one.")
    return columns[0]


def _plain(name: str) -> str:
    return name.strip().casefold()
