"""A run's `checkpoint` folder: saving without ever losing the last whole checkpoint, and finding it again.

Ranks write into one hidden folder, and each leaves a note when its file is synced. The primary rank collects the
notes, adds `meta.json` and renames the folder. Only then are old checkpoints removed.
"""

import itertools
import logging
import os
import re
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dragon_ms.checkpoint.ranks import Ranks, together
from dragon_ms.checkpoint.records import Damaged, RankRecord, Unreadable, read_record, write_record
from dragon_ms.checkpoint.step_folder import (
    META_FILE,
    Checkpoint,
    Part,
    seal,
    tokenizer_in,
    without_readers,
    write_rank,
)
from dragon_ms.checkpoint.tensors import LazyTensor, Shard
from dragon_ms.errors import CheckpointError
from dragon_ms.files.durable import publish, remove, sync, writing
from dragon_ms.run_folder.paths import CHECKPOINT_FOLDER, TOKENIZER_FOLDER, RunFolder

logger = logging.getLogger(__name__)

SHARED_FOLDER_DELAY = 120.0
"""Seconds that a network file system may take to show one node's file to another."""
READ_RETRY_PAUSES: Sequence[float] = (0.2, 1.0, 4.0)
_POLL_SECONDS = 0.02


class _Alone:
    rank = 0
    size = 1

    def gather(self, value: Any) -> list[Any]:
        return [value]


class CheckpointStore:
    """The checkpoints of one run. In a parallel job every rank makes the same calls, and all raise the same errors."""

    def __init__(
        self,
        output_dir: str | Path | RunFolder,
        keep: int | None = 5,
        async_save: bool = False,
        remove_redundancy: bool = False,
        world: Ranks | None = None,
    ) -> None:
        self.home = output_dir if isinstance(output_dir, RunFolder) else None
        self._root = output_dir.anchor if isinstance(output_dir, RunFolder) else Path(output_dir)
        self._keep = keep
        self._async_save = async_save
        self._remove_redundancy = remove_redundancy
        self._world: Ranks = world or _Alone()
        self._damaged: set[int] = set()
        self._pending: _Save | None = None
        self._sound_step: int | None = None
        self._awaiting_proof: int | None = None

    @property
    def folder(self) -> Path:
        return (self.home.path if self.home else self._root) / CHECKPOINT_FOLDER

    def path_of(self, step: int) -> Path:
        return self.folder / _name_of(step)

    def steps(self) -> list[int]:
        """The steps that have a folder, oldest first."""
        return sorted(_step_folders(self._root / CHECKPOINT_FOLDER))

    def latest(self) -> Checkpoint | None:
        """The newest checkpoint that is whole. Damaged ones are named, and the next save moves them aside."""
        self.wait()
        folder = self.folder
        found = together(self._world, lambda: _step_folders(folder))
        names = self._world.gather([found[step].name for step in sorted(found)])[0]
        checkpoint = _newest_whole([folder / name for name in names], self._world)
        if checkpoint:
            checkpoint.release()  # only this store prunes here
        self._damaged = {step for step in found if checkpoint and step > checkpoint.step}
        return checkpoint

    def vouch_for(self, step: int) -> None:
        """Says that this step went well, so the weights before it were sound. The newest checkpoint of those stays."""
        self._sound_step = step
        is_idle = self._pending is None or self._pending.is_over()
        if is_idle and self._awaiting_proof is not None and self._awaiting_proof < step:
            self._prune(self._awaiting_proof)

    def save(
        self,
        step: int,
        tensors: Mapping[str, np.ndarray | Shard],
        meta: Mapping[str, Any],
        save_tokenizer: Callable[[Path], object] | None = None,
    ) -> Path:
        """Saves this rank's tensors. A bare array is a whole tensor that every rank holds.

        `meta["model"]` holds the model's settings. `valid_loss`, `valid_samples` and `by_clock` bear on pruning.
        The checkpoint gets a copy of the run's tokenizer, which `save_tokenizer` writes if it is not there.
        """
        self.wait()
        world, folder = self._world, self._root / CHECKPOINT_FOLDER
        save = _Save(folder / _name_of(step), self.path_of(step), world.size)
        parts = {name: self._part(tensor) for name, tensor in tensors.items()}
        meta = dict(meta)

        def prepare() -> None:
            if world.rank == 0:
                with writing(save.shown):
                    _tidy(folder)
                    while self._damaged:
                        self._move_aside(self._damaged.pop())
                    save.staged.mkdir(parents=True)
                    if save_tokenizer and not tokenizer_in(self._root):
                        save_tokenizer(self._root / TOKENIZER_FOLDER)
                    sync(self._root)

        def commit() -> None:
            seal(save.staged, step, meta, save.collect_notes(), tokenizer_in(self._root))
            save.publish()
            self._prune(step)

        together(world, prepare)
        save.written = save.start(lambda: save.write(world.rank, parts, self._remove_redundancy))
        if world.rank == 0:
            save.committed = save.start(commit)
        self._pending = save
        if not self._async_save:
            self.wait()
        return save.shown

    def has_failed(self) -> bool:
        """Whether this rank knows already that `wait` will raise."""
        return self._pending is not None and self._pending.has_failed()

    def drain(self) -> None:
        """Lets the last save end when the job is failing, and the ranks can no longer be counted on to answer."""
        if self._pending and not self._pending.written.exception():
            with suppress(CheckpointError):
                self._pending.finish()

    def wait(self) -> None:
        """Returns once the last save is on the disk, or raises its error."""
        save, self._pending = self._pending, None
        if save is None:
            return
        try:
            together(self._world, save.written.result)
            together(self._world, save.finish)
        except CheckpointError:
            save.abandon()
            raise

    def _part(self, tensor: np.ndarray | Shard) -> Part:
        if not isinstance(tensor, Shard):
            tensor = Shard(tensor, np.shape(tensor), (0,) * np.ndim(tensor), redundant=self._world.rank != 0)
        # Training goes on during an asynchronous save, and updates its arrays in place.
        must_copy = self._async_save and not (self._remove_redundancy and tensor.redundant)
        array = np.array(tensor.array) if must_copy else np.asarray(tensor.array)
        return Part(
            LazyTensor.of(array), tuple(map(int, tensor.shape)), tuple(map(int, tensor.offset)), tensor.redundant
        )

    def _prune(self, newest: int) -> None:
        """What cannot be read or removed now, or is being read, is left for the next time."""
        if self._keep is None:
            return
        folder, sound_step, whole = self._root / CHECKPOINT_FOLDER, self._sound_step, []
        with suppress(OSError, Unreadable):
            for step in (step for step in self.steps() if step <= newest):
                try:
                    whole.append(_Candidate.at(folder / _name_of(step)))
                except Damaged:
                    self._move_aside(step)
                except CheckpointError:
                    continue
        kept = _worth_keeping(whole, self._keep)
        proven = [each for each in whole if sound_step is not None and each.step < sound_step][-1:]
        self._awaiting_proof = None if kept.issuperset(proven) else newest
        for each in set(whole) - kept - set(proven):
            with suppress(OSError):
                with without_readers(each.path):
                    doomed = each.path.rename(_hidden(each.path, "partial"))
                remove(doomed)

    def _move_aside(self, step: int) -> None:
        """A damaged checkpoint is neither overwritten nor pruned: its owner may want to repair it."""
        path = self._root / CHECKPOINT_FOLDER / _name_of(step)
        names = (f"damaged_{path.name}{f'.{count}' if count else ''}" for count in itertools.count())
        name = next(name for name in names if not path.with_name(name).exists())
        with suppress(FileNotFoundError):
            path.rename(path.with_name(name))
            logger.warning("%s is damaged, and has been moved to %s", self.path_of(step), name)


class _Candidate(NamedTuple):
    """What pruning knows of a checkpoint."""

    path: Path
    step: int
    valid_loss: float | None
    valid_samples: str
    by_clock: bool

    @classmethod
    def at(cls, path: Path) -> "_Candidate":
        checkpoint = Checkpoint(path)
        checkpoint.release()
        meta = checkpoint.meta
        return cls(
            path, checkpoint.step, checkpoint.valid_loss, str(meta.get("valid_samples")), bool(meta.get("by_clock"))
        )


def _worth_keeping(oldest_first: list[_Candidate], keep: int) -> set[_Candidate]:
    """The clock's checkpoints get the room that the others leave. Losses on different samples are not compared."""
    preferred = sorted(oldest_first, key=lambda each: not each.by_clock)[-keep:]
    rated = [each for each in oldest_first if each.valid_loss is not None]
    worst_first = sorted(rated, key=lambda each: (each.valid_loss, each.step), reverse=True)
    best = {each.valid_samples: each for each in worst_first}
    return {*preferred, *oldest_first[-1:], *best.values()}


class _Save:
    """One save in progress. Its threads talk to the other ranks through files only, never through collectives."""

    def __init__(self, target: Path, shown: Path, world_size: int) -> None:
        self.target, self.shown = target, shown
        self.staged = _hidden(target, "partial")
        self.written: Future[None] = Future()
        self.committed: Future[None] | None = None
        self._notes = [self.staged / f"rank_{rank}.json" for rank in range(world_size)]
        self._give_up = threading.Event()

    def start(self, work: Callable[[], None]) -> "Future[None]":
        future: Future[None] = Future()

        def run() -> None:
            try:
                with writing(self.shown):
                    work()
                future.set_result(None)
            except BaseException as error:
                future.set_exception(error)

        # A daemon, because the primary's would wait for ever for the note of a rank that has died.
        threading.Thread(target=run, name="checkpoint", daemon=True).start()
        return future

    def write(self, rank: int, parts: Mapping[str, Part], remove_redundancy: bool) -> None:
        self.staged.mkdir(parents=True, exist_ok=True)
        draft = self._notes[rank].with_suffix(".draft")
        write_record(draft, write_rank(self.staged, rank, parts, remove_redundancy))
        draft.rename(self._notes[rank])

    def collect_notes(self) -> list[RankRecord]:
        records = []
        for rank, note in enumerate(self._notes):
            while note not in self.staged.iterdir():  # a listing also refreshes a network client's cache
                if self._give_up.wait(_POLL_SECONDS):
                    raise CheckpointError(
                        f"Rank {rank}'s part of {self.shown} cannot be seen from rank 0. "
                        "Put output_dir on a file system that all nodes share."
                    )
            records.append(read_record(note, RankRecord))
            note.unlink()
        return records

    def publish(self) -> None:
        replaced = _hidden(self.target, "replaced")
        if self.target.exists():
            self.target.rename(replaced)
        publish(self.staged, self.target)
        remove(replaced)

    def is_over(self) -> bool:
        return (self.committed or self.written).done()

    def has_failed(self) -> bool:
        return any(part and part.done() and part.exception() for part in (self.written, self.committed))

    def finish(self) -> None:
        """Waits for the commit, once every rank is known to have written."""
        if self.committed:
            patience = threading.Timer(SHARED_FOLDER_DELAY, self._give_up.set)
            patience.daemon = True
            patience.start()
            try:
                self.committed.result()
            finally:
                patience.cancel()

    def abandon(self) -> None:
        if self.committed:
            self._give_up.set()
            self.committed.exception()
            remove(self.staged)


def open_checkpoint(path: str | Path) -> Checkpoint:
    """A step folder, or the newest whole checkpoint of a run folder."""
    checkpoint = find_checkpoint(Path(path))
    if checkpoint is None:
        raise CheckpointError(f"There is no checkpoint in {path}. Name a run's output folder, or a step folder.")
    return checkpoint


def find_checkpoint(path: Path) -> Checkpoint | None:
    """Like `open_checkpoint`, but None where there is none. A file or rank folder stands for its step folder."""
    if not path.exists():
        return None
    if path.name == META_FILE or (path.suffix.lower() == ".safetensors" and path.parent.name.startswith("rank_")):
        path = path.parent
    if re.fullmatch(r"rank_\d+", path.name):
        path = path.parent
    if (path / META_FILE).exists() or ("step_" in path.name and (path / "rank_0").is_dir()):
        return _verified(path, _Alone())

    def listing() -> list[Path]:
        found = _step_folders(path / CHECKPOINT_FOLDER) or _step_folders(path)
        return [found[step] for step in sorted(found)]

    while True:
        folders = listing()
        try:
            return _newest_whole(folders, _Alone())
        except _Gone:
            if listing() == folders:
                raise


class _Gone(CheckpointError):
    """A live run pruned the folder after it was listed, so there is a newer one."""


def _verified(folder: Path, world: Ranks) -> Checkpoint:
    """The ranks share the reading that the checksums take."""
    pauses = iter(READ_RETRY_PAUSES)
    while True:
        try:
            checkpoint = Checkpoint(folder)
            checkpoint.verify(range(world.rank, checkpoint.world_size, world.size))
            return checkpoint
        except Unreadable as error:
            if (pause := next(pauses, None)) is None:
                raise Unreadable(
                    f"{error} That need not be damage, so no older checkpoint is used. Try again; if the file is "
                    f"lost for good, move {folder.name} out of {folder.parent}."
                ) from error
            time.sleep(pause)


def _newest_whole(folders: list[Path], world: Ranks) -> Checkpoint | None:
    def examine(folder: Path) -> Checkpoint | str:
        try:
            return _verified(folder, world)
        except Damaged as error:
            if not os.path.lexists(folder):
                raise _Gone(f"{folder} cannot be seen, although it was listed. Try again.") from error
            return str(error)

    problems: list[str] = []
    for folder in reversed(folders):
        found = together(world, partial(examine, folder))
        problem = next(filter(None, world.gather(found if isinstance(found, str) else None)), None)
        if problem is None:
            assert isinstance(found, Checkpoint)
            for passed_over in problems:
                logger.warning("%s Using %s instead.", passed_over, folder)
            return found
        problems.append(problem)
    if problems:
        advice = (
            f"No checkpoint in {folders[0].parent} is whole. Restore one, or move that folder away to start afresh."
        )
        raise CheckpointError("\n".join([*problems, advice]))
    return None


def _name_of(step: int) -> str:
    return f"step_{step:08d}"


def _hidden(step_folder: Path, state: str) -> Path:
    return step_folder.with_name(f".{step_folder.name}.{state}")


def _step_folders(folder: Path) -> dict[int, Path]:
    """A folder that was being replaced when the job was killed stands in for its step."""
    try:
        entries = sorted(folder.iterdir())  # not `glob`, to which a folder that cannot be read is empty
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as error:
        raise Unreadable(f"Cannot read {folder}: {error.strerror}.") from error
    matches = ((re.fullmatch(r"step_(\d+)|\.step_(\d+)\.replaced", entry.name), entry) for entry in entries)
    return {int(match[1] or match[2]): entry for match, entry in matches if match}


def _tidy(folder: Path) -> None:
    """Clears what a killed job left behind."""
    for entry in _step_folders(folder).values():
        if entry.suffix == ".replaced":
            entry.rename(folder / entry.stem.lstrip("."))
    for entry in [*folder.glob(".step_*.partial"), *folder.glob(".step_*.replaced")]:
        remove(entry)
