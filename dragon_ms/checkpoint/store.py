"""A run's `checkpoint` folder: saving without ever losing the last whole checkpoint, and finding it again.

Ranks write into one hidden folder, and each leaves a note when its file is synced. The primary rank collects the
notes, adds `meta.json` and renames the folder. Only then are old checkpoints removed.
"""

import logging
import re
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import numpy as np

from dragon_ms.checkpoint.ranks import Ranks, together
from dragon_ms.checkpoint.records import NewerFormat, RankRecord, read_record, write_record
from dragon_ms.checkpoint.run_folder import CHECKPOINT_FOLDER
from dragon_ms.checkpoint.step_folder import META_FILE, Checkpoint, Part, seal, tokenizer_in, write_rank
from dragon_ms.checkpoint.tensors import LazyTensor, Shard
from dragon_ms.durable import publish, remove, sync, writing
from dragon_ms.errors import CheckpointError

logger = logging.getLogger(__name__)

SHARED_FOLDER_DELAY = 120.0
"""Seconds that a network file system may take to show one node's file to another."""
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
        output_dir: str | Path,
        keep: int | None = 5,
        async_save: bool = False,
        remove_redundancy: bool = False,
        world: Ranks | None = None,
    ) -> None:
        self.folder = Path(output_dir) / CHECKPOINT_FOLDER
        self._keep = keep
        self._async_save = async_save
        self._remove_redundancy = remove_redundancy
        self._world: Ranks = world or _Alone()
        self._damaged: set[int] = set()
        self._pending: _Save | None = None

    def path_of(self, step: int) -> Path:
        return self.folder / f"step_{step:08d}"

    def steps(self) -> list[int]:
        """The steps that have a folder, oldest first."""
        return sorted(_step_folders(self.folder))

    def latest(self) -> Checkpoint | None:
        """The newest checkpoint that is whole. Damaged ones are named in the log and passed over."""
        self.wait()
        found = _step_folders(self.folder)
        folders = self._world.gather([str(found[step]) for step in sorted(found)] if self._world.rank == 0 else None)[0]
        checkpoint = _newest_whole([Path(folder) for folder in folders], self._world)
        self._damaged = {step for step in found if checkpoint and step > checkpoint.step}
        return checkpoint

    def save(self, step: int, tensors: Mapping[str, np.ndarray | Shard], meta: Mapping[str, Any]) -> Path:
        """Saves this rank's tensors. A bare array is a whole tensor that every rank holds.

        `meta["model"]` holds the model's settings, and the checkpoint with the lowest `meta["valid_loss"]` is kept.
        """
        self.wait()
        world, save = self._world, _Save(self.path_of(step), self._world.size)
        parts = {name: self._part(tensor) for name, tensor in tensors.items()}
        meta = dict(meta)

        def prepare() -> None:
            if world.rank == 0:
                with writing(save.target):
                    _tidy(self.folder)
                    save.staged.mkdir(parents=True)
                    sync(self.folder.parent)

        def commit() -> None:
            seal(save.staged, step, meta, save.collect_notes(), tokenizer_in(self.folder.parent))
            save.publish()
            self._damaged.discard(step)
            self._remove_old(step)

        together(world, prepare)
        save.written = save.start(lambda: save.write(world.rank, parts, self._remove_redundancy))
        if world.rank == 0:
            save.committed = save.start(commit)
        self._pending = save
        if not self._async_save:
            self.wait()
        return save.target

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

    def _remove_old(self, newest: int) -> None:
        """Keeps the newest and the best. A damaged folder neither counts nor goes: its owner may want to repair it."""
        if self._keep is None:
            return
        whole = []
        for step in self.steps():
            if step <= newest and step not in self._damaged:
                try:
                    whole.append(Checkpoint(self.path_of(step)))
                except CheckpointError:
                    self._damaged.add(step)
        rated = [(checkpoint.valid_loss, checkpoint.step) for checkpoint in whole if checkpoint.valid_loss is not None]
        for checkpoint in whole[: -self._keep]:
            if not rated or checkpoint.step != min(rated)[1]:
                remove(checkpoint.path.rename(_hidden(checkpoint.path, "partial")))


class _Save:
    """One save in progress. Its threads talk to the other ranks through files only, never through collectives."""

    def __init__(self, target: Path, world_size: int) -> None:
        self.target = target
        self.staged = _hidden(target, "partial")
        self.written: Future[None] = Future()
        self.committed: Future[None] | None = None
        self._notes = [self.staged / f"rank_{rank}.json" for rank in range(world_size)]
        self._give_up = threading.Event()

    def start(self, work: Callable[[], None]) -> "Future[None]":
        future: Future[None] = Future()

        def run() -> None:
            try:
                with writing(self.target):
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
                        f"Rank {rank}'s part of {self.target} cannot be seen from rank 0. "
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
    if path.name == META_FILE or (path.suffix == ".safetensors" and path.parent.name.startswith("rank_")):
        path = path.parent
    if re.fullmatch(r"rank_\d+", path.name):
        path = path.parent
    if (path / META_FILE).exists() or (path.name.startswith("step_") and (path / "rank_0").is_dir()):
        checkpoint = Checkpoint(path)
        checkpoint.verify()
        return checkpoint
    folders = _step_folders(path / CHECKPOINT_FOLDER) or _step_folders(path)
    return _newest_whole([folders[step] for step in sorted(folders)], _Alone())


def _newest_whole(folders: list[Path], world: Ranks) -> Checkpoint | None:
    """The ranks share the reading that the checksums take."""
    problems: list[str] = []
    for folder in reversed(folders):
        checkpoint, problem = None, None
        try:
            checkpoint = Checkpoint(folder)
            checkpoint.verify(range(world.rank, checkpoint.world_size, world.size))
        except NewerFormat:
            raise
        except CheckpointError as error:
            problem = str(error)
        problem = next(filter(None, world.gather(problem)), None)
        if problem is None:
            for passed_over in problems:
                logger.warning("%s Using %s instead.", passed_over, folder)
            return checkpoint
        problems.append(problem)
    if problems:
        advice = (
            f"No checkpoint in {folders[0].parent} is whole. Restore one, or move that folder away to start afresh."
        )
        raise CheckpointError("\n".join([*problems, advice]))
    return None


def _hidden(step_folder: Path, state: str) -> Path:
    return step_folder.with_name(f".{step_folder.name}.{state}")


def _step_folders(folder: Path) -> dict[int, Path]:
    """A folder that was being replaced when the job was killed stands in for its step."""
    entries = [*folder.glob(".step_*.replaced"), *folder.glob("step_*")]
    matches = ((re.fullmatch(r"step_(\d+)|\.step_(\d+)\.replaced", entry.name), entry) for entry in entries)
    return {int(match[1] or match[2]): entry for match, entry in matches if match}


def _tidy(folder: Path) -> None:
    """Clears what a killed job left behind."""
    for entry in _step_folders(folder).values():
        if entry.suffix == ".replaced":
            entry.rename(folder / entry.stem.lstrip("."))
    for entry in [*folder.glob(".step_*.partial"), *folder.glob(".step_*.replaced")]:
        remove(entry)
