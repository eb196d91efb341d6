"""Dataset repositories on the Hugging Face Hub, or copies of them in a folder."""

import fnmatch
import os
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from dragon_ms.config.data import TextDataLoader
from dragon_ms.errors import DataError
from dragon_ms.files import expand_home
from dragon_ms.files.download import patiently, rate_limit_of
from dragon_ms.files.input_files import Format, format_of_name

T = TypeVar("T")
_ALL_FILES = {"train_files": (), "auto_discover_train_files": True}
PRESETS: dict[str, dict[str, Any]] = {
    "deep_math": {
        "repo_id": "zwhe99/DeepMath-103K",
        "format": "parquet",
        "template": "Question:\n{question}\n\nAnswer:\n{final_answer}",
    },
    "tiny_chat": {"repo_id": "starhopp3r/TinyChat", "format": "text", "train_files": ("tinychat.txt",)},
    "webscale_rl": {
        "repo_id": "Salesforce/Webscale-RL",
        "format": "parquet",
        "template": (
            "Context:\n{pretrain_text}\n\nDomain: {domain}\nPersona: {persona}\nQuestion: {question}\nAnswer: {answer}"
        ),
    },
    "poetry_foundation": {
        "repo_id": "suayptalha/Poetry-Foundation-Poems",
        "format": "csv",
        "template": "{Title}\n\n{Poem}",
    },
    "open_web_text_gpt2": {"repo_id": "chanind/openwebtext-gpt2", "format": "parquet", "sequence_field": "input_ids"},
    "nemotron_climb_mix": {"repo_id": "nvidia/Nemotron-ClimbMix", "format": "parquet", "sequence_field": "tokens"},
}
_TRAIN_NAME = re.compile(r"(?<![a-z])train", re.IGNORECASE)


def with_preset(settings: TextDataLoader) -> TextDataLoader:
    """The settings with a named corpus's keys wherever they are unset."""
    if settings.source not in PRESETS:
        return settings
    preset = _ALL_FILES | PRESETS[settings.source]
    if settings.text_fields:
        preset.pop("template", None)
    return settings.model_copy(update={key: preset[key] for key in preset if getattr(settings, key) in (None, False)})


class Repository:
    """A repository's files. Each is downloaded when it is reached, so `max_records` spares the rest."""

    def __init__(self, settings: TextDataLoader) -> None:
        self._settings = settings
        self._name = str(settings.repo_id)
        self.format: Format = settings.format or "jsonl"
        folder = expand_home(self._name)
        self.folder = folder if folder.is_dir() else None
        self.discovers = settings.auto_discover_train_files and not settings.train_files
        self.train_patterns = settings.train_files or ()
        if settings.train_files is None and not self.discovers:
            self.train_patterns = ("train.jsonl",)

    def train_files(self) -> Iterator[Path]:
        return map(self._fetch, self._discover() if self.discovers else self._expand(self.train_patterns))

    def validation_files(self) -> Iterator[Path]:
        return map(self._fetch, self._expand(self._settings.validation_files))

    def _discover(self) -> list[str]:
        held_out = self._expand(self._settings.validation_files)
        names = [name for name in self._listing if format_of_name(name) == self.format and name not in held_out]
        if not names:
            raise DataError(f"{self._name} has no {self.format} files to train on. {self._what_it_has()}")
        return [name for name in names if _TRAIN_NAME.search(name)] or names

    def _expand(self, patterns: Sequence[str]) -> list[str]:
        names = []
        for pattern in patterns:
            matches = fnmatch.filter(self._listing, pattern) if re.search(r"[*?]", pattern) else [pattern]
            if not matches:
                raise DataError(f"No file of {self._name} matches {pattern}. {self._what_it_has()}")
            names += matches
        return list(dict.fromkeys(names))  # a file that two patterns match is read once

    def _what_it_has(self) -> str:
        return f"It has: {', '.join(self._listing[:10]) or 'nothing'}. Set format and train_files to match."

    @cached_property
    def _listing(self) -> list[str]:
        if self.folder:
            files = (file.relative_to(self.folder) for file in self.folder.rglob("*") if file.is_file())
            return sorted(file.as_posix() for file in files if not any(part[0] == "." for part in file.parts))
        place = {"repo_type": "dataset", "revision": self._settings.revision}
        return sorted(self._ask("its file list", lambda api: api.list_repo_files(self._name, **place)))

    def _fetch(self, name: str) -> Path:
        if self.folder:
            if not (self.folder / name).is_file():
                raise DataError(f"{self._name} has no file {name}. {self._what_it_has()}")
            return self.folder / name
        settings = self._settings
        downloads = settings.cache_dir and settings.cache_dir / "hub"
        place = {"repo_type": "dataset", "revision": settings.revision, "cache_dir": downloads}
        return Path(self._ask(name, lambda api: api.hf_hub_download(self._name, name, **place)))

    def _ask(self, file: str, request: Callable[[Any], T]) -> T:
        from huggingface_hub import HfApi, errors

        token = self._settings.token
        api = HfApi(os.environ.get("HF_ENDPOINT"), token and token.get_secret_value())
        try:
            return patiently(lambda: request(api))
        except errors.RepositoryNotFoundError as error:
            raise DataError(
                f"The dataset {self._name} does not exist, or is private or gated. Check repo_id, and set HF_TOKEN."
            ) from error
        except errors.RevisionNotFoundError as error:
            raise DataError(f"{self._name} has no revision {self._settings.revision}.") from error
        except errors.HFValidationError as error:
            raise DataError(f"repo_id {self._name!r} is neither a folder nor a name such as owner/dataset.") from error
        except (OSError, ValueError) as error:
            if isinstance(error, errors.EntryNotFoundError) and not isinstance(error, errors.LocalEntryNotFoundError):
                raise DataError(f"{self._name} has no file {file}. {self._what_it_has()}") from error
            if rate_limit_of(error) is not None:
                raise DataError(
                    f"The Hub keeps refusing {file} of {self._name} with 429, too many requests. "
                    "Try again later, or set HF_TOKEN, which raises the limit."
                ) from error
            raise DataError(
                f"Cannot download {file} from {self._name}: {str(error).splitlines()[0]}\n"
                "Without a network, set repo_id to a folder that holds the dataset's files."
            ) from error
