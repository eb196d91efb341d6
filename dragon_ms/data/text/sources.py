"""Where a `TextDataLoader` finds its files, and the rules by which they become documents."""

import fnmatch
import hashlib
import itertools
import shutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from dragon_ms.config.data import TextDataLoader
from dragon_ms.data.ingest.documents import Chunk, DocumentRules, read_chunks, read_texts
from dragon_ms.data.ingest.records import ReadOptions
from dragon_ms.data.text.hub import Repository, with_preset
from dragon_ms.errors import DataError
from dragon_ms.files.cache import Cache, file_stamp
from dragon_ms.files.download import download, is_redacted, redacted
from dragon_ms.files.input_files import format_of_name, list_files

SHAKESPEARE_FILE = "tinyshakespeare.txt"
SHAKESPEARE_URL = "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"

_QUICK_DIGEST_BYTES = 1 << 26


@dataclass(frozen=True)
class TextFiles:
    name: str
    contents_key: Any
    """Changes whenever the files do."""
    train_files: Callable[[], Iterable[Path]]
    validation_files: Callable[[], Iterable[Path]] | None = None
    options: ReadOptions = field(default_factory=lambda: ReadOptions("text"))
    rules: DocumentRules = field(default_factory=DocumentRules)
    max_records: int | None = None
    splits_by_document: bool = False
    """Documents end with EOS, and none is divided between training and validation."""
    in_both: tuple[str, ...] = ()
    """Validation files that training reads too."""

    @property
    def key(self) -> list[Any]:
        """Without `quoting`, which the keys of stored runs' entries lack."""
        options = {name: value for name, value in asdict(self.options).items() if name != "quoting"}
        return [self.contents_key, options, asdict(self.rules), self.max_records]

    def chunks(self, validation: bool = False) -> Iterator[Chunk]:
        files = (self.validation_files or list)() if validation else self.train_files()
        return read_chunks(files, self.options, self.rules, self.max_records)

    def check_files_held_out(self) -> None:
        if self.in_both:
            raise DataError(
                f"The validation data overlaps the training data: {self.in_both[0]} of {self.name} is in "
                "validation_files, and is trained on too. Narrow train_files, or validate on other files."
            )

    def texts(self) -> Iterator[str]:
        return read_texts(itertools.chain(self.chunks(), self.chunks(validation=True)), self.rules)


def open_text_files(settings: TextDataLoader, cache: Cache) -> TextFiles:
    if settings.source == "python_docs":
        return _of_files("python_docs", [_python_docs(cache)])
    if settings.source == "shakespeare":
        return _of_files("shakespeare", [_shakespeare(settings.url or SHAKESPEARE_URL, cache)])
    return _local_text(settings) if settings.source == "local_text" else _hub(with_preset(settings))


def _of_files(name: str, files: list[Path]) -> TextFiles:
    return TextFiles(name, _contents_key(files), lambda: files)


def _contents_key(files: list[Path]) -> list[Any]:
    if _total_size(files) > _QUICK_DIGEST_BYTES:
        return [file_stamp(file) for file in files]
    try:
        return [hashlib.sha256(file.read_bytes()).hexdigest() for file in files]
    except OSError as error:
        raise DataError(f"Cannot read {error.filename}: {error.strerror}.") from error


def _local_text(settings: TextDataLoader) -> TextFiles:
    file_format = settings.format or "text"
    files = list_files([str(settings.path)], file_format)
    if settings.format is None:
        _refuse_records(files)
    source = _of_files(str(settings.path), files)
    if held_out := list_files(settings.validation_files, file_format):
        excluded = {file.resolve() for file in held_out}
        if not (files := [file for file in files if file.resolve() not in excluded]):
            raise DataError(f"validation_files holds all of {settings.path}, so nothing is left to train on.")
        source = TextFiles(
            source.name, [_contents_key(files), _contents_key(held_out)], lambda: files, lambda: held_out
        )
    options = ReadOptions(
        file_format, settings.documents, settings.encoding, settings.normalize_newlines, settings.quoting
    )
    source = replace(source, options=options, max_records=settings.max_records)
    if file_format != "text":
        return replace(source, rules=_record_rules(settings))
    if settings.documents == "files":
        return source
    return replace(source, rules=DocumentRules(under_two_tokens="refuse"), splits_by_document=True)


def _refuse_records(files: list[Path]) -> None:
    """Read as text, records would teach the model their syntax. A few among texts, as in source code, do no harm."""
    records = [file for file in files if format_of_name(file) not in (None, "text")]
    if 2 * _total_size(records) > _total_size(files):
        named = format_of_name(records[0])
        raise DataError(
            f"{records[0]} is named like a {named} file, but local_text reads plain text by default. "
            f"Set data_loader.format to {named} for the text of its records, or to text for the file as it is."
        )


def _total_size(files: list[Path]) -> int:
    return sum(file.stat().st_size for file in files)


def _hub(settings: TextDataLoader) -> TextFiles:
    repository = Repository(settings)
    key: list[Any]
    if repository.folder:
        key = [_contents_key(list(files)) for files in (repository.train_files(), repository.validation_files())]
    else:  # the first download is kept, so a run resumes without the network, and on the same data
        key = [settings.repo_id, settings.revision, settings.train_files, settings.validation_files]
        if repository.discovers != (settings.train_files == ()):  # an empty list means discovery unless marked
            key.append(repository.discovers)
    return TextFiles(
        name=str(settings.repo_id),
        contents_key=key,
        train_files=repository.train_files,
        validation_files=repository.validation_files if settings.validation_files else None,
        options=ReadOptions(
            repository.format, "lines", settings.encoding, settings.normalize_newlines, settings.quoting
        ),
        rules=_record_rules(settings),
        max_records=settings.max_records,
        in_both=tuple(
            name
            for name in settings.validation_files
            if any(fnmatch.fnmatch(name, each) or fnmatch.fnmatch(each, name) for each in repository.train_patterns)
        ),
    )


def _record_rules(settings: TextDataLoader) -> DocumentRules:
    fields = (settings.text_fields or ("text",), settings.field_separator, settings.template, settings.sequence_field)
    return DocumentRules(*fields, end_with_newline=True, under_two_tokens="drop")


def _python_docs(cache: Cache) -> Path:
    """The language reference that `help()` shows, which every Python brings along."""
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise DataError("This Python lacks pydoc_data. Use source: local_text with a text file.") from None
    text = "\n".join(dict.fromkeys(topics[name] for name in sorted(topics)))
    name = "python_docs.txt"
    return cache.entry("texts", text, lambda folder: (folder / name).write_bytes(text.encode())) / name


def _shakespeare(url: str, cache: Cache) -> Path:
    placed = cache.folder / SHAKESPEARE_FILE
    if placed.exists():
        return placed

    def fetch(folder: Path) -> None:
        advice = f"Put the file at {placed}, or use source: python_docs, which needs no network."
        if stored := cache.find("texts", url):  # where a run whose config.yaml holds this URL left its download
            shutil.copyfile(stored / SHAKESPEARE_FILE, folder / SHAKESPEARE_FILE)
        elif is_redacted(url):
            raise DataError(
                f"The download from {url} is not in the cache, and a run folder keeps only a digest of its URL. "
                f"Set data_loader.url again. Or: {advice}"
            )
        else:
            try:
                download(url, folder / SHAKESPEARE_FILE)
            except DataError as error:
                raise DataError(f"{error} {advice}") from None

    return cache.entry("texts", redacted(url), fetch) / SHAKESPEARE_FILE
