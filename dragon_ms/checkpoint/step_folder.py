"""One checkpoint on the disk: `meta.json`, a safetensors file for each rank, and the tokenizer."""

import fcntl
import math
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from dragon_ms.checkpoint.lineage import Lineage
from dragon_ms.checkpoint.records import (
    FORMAT_VERSION,
    Ancestor,
    CheckpointRecord,
    Damaged,
    RankRecord,
    StoredFile,
    StoredPiece,
    StoredTensor,
    contents_checksum,
    read_record,
    reading,
    run_checksum,
    write_record,
)
from dragon_ms.checkpoint.tensor_file import checksum, read_box, write_tensors
from dragon_ms.checkpoint.tensors import LazyTensor, Piece, Shape, TensorInfo, TensorSet, tiles
from dragon_ms.errors import CheckpointError
from dragon_ms.files.durable import copy_folder, sync, sync_tree
from dragon_ms.run_folder.paths import TOKENIZER_FOLDER

META_FILE = "meta.json"


class Part(NamedTuple):
    """A rank's part of a tensor, on its way to the disk."""

    tensor: LazyTensor
    shape: Shape
    offset: Shape
    redundant: bool


def rank_file(folder: Path, rank: int) -> Path:
    return folder / f"rank_{rank}" / "tensors.safetensors"


def tokenizer_in(folder: Path) -> Path | None:
    """The tokenizer's folder in a run folder, a step folder or an export, if it has one."""
    return folder / TOKENIZER_FOLDER if (folder / TOKENIZER_FOLDER).is_dir() else None


class Checkpoint(TensorSet):
    """A step folder. Opening it finds missing and truncated files; `verify` also finds changed bytes.

    Tensors are read when they are asked for. So that a live run does not prune the folder meanwhile, this holds a
    shared lock on its `meta.json` until it is released or collected.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with reading(path / META_FILE):
            lock = (path / META_FILE).open("rb")
        self.release = weakref.finalize(self, lock.close)
        with suppress(OSError):  # a file system without locks
            fcntl.flock(lock, fcntl.LOCK_SH)
        self.record = read_record(path / META_FILE, CheckpointRecord)
        self.step = self.record.step
        self.meta = self.record.run
        self.world_size = len(self.record.files)
        self._check_files()
        stored = self.record.tensors
        super().__init__(
            path,
            {name: TensorInfo(tensor.shape, tensor.dtype) for name, tensor in stored.items()},
            {name: self._pieces_of(name, tensor) for name, tensor in stored.items()},
        )

    @property
    def valid_loss(self) -> float | None:
        loss = self.meta.get("valid_loss")
        return loss if isinstance(loss, float) and math.isfinite(loss) else None

    @property
    def lineage(self) -> Lineage:
        entries = self.meta.get("lineage", [])
        return tuple(Ancestor.model_validate({"step": self.step} | entry) for entry in entries)

    @property
    def tokenizer_dir(self) -> Path | None:
        return tokenizer_in(self.path)

    def verify(self, ranks: Sequence[int] | None = None) -> None:
        """Reads the files of these ranks, or of all, and compares their checksums. The tokenizer counts as rank 0's."""
        ranks = range(self.world_size) if ranks is None else ranks
        files = {rank_file(self.path, rank): self.record.files[rank] for rank in ranks}
        for path, saved in (files | (self._tokenizer_files() if 0 in ranks else {})).items():
            check_bytes(path, saved)

    def _tokenizer_files(self) -> dict[Path, StoredFile]:
        return {self.path / TOKENIZER_FOLDER / name: saved for name, saved in self.record.tokenizer_files.items()}

    def _check_files(self) -> None:
        for rank, saved in enumerate(self.record.files):
            check_size(rank_file(self.path, rank), saved, f"the shard of rank {rank} of {self.world_size}")
        for path, saved in self._tokenizer_files().items():
            check_size(path, saved, "part of the model's tokenizer")

    def _pieces_of(self, name: str, tensor: StoredTensor) -> list[Piece]:
        infos = [TensorInfo(piece.size, tensor.dtype) for piece in tensor.pieces]
        fit_their_files = all(
            rank < self.world_size and info.nbytes <= self.record.files[rank].bytes
            for piece, info in zip(tensor.pieces, infos, strict=True)
            for rank in piece.ranks
        )
        if not (fit_their_files and _is_whole(tensor)):
            raise Damaged(f"{self.path / META_FILE} is damaged: the pieces of {name} do not make up the whole.")
        return [
            Piece(piece.offset, piece.size, partial(read_box, rank_file(self.path, piece.ranks[0]), name, info))
            for piece, info in zip(tensor.pieces, infos, strict=True)
        ]


@contextmanager
def without_readers(folder: Path) -> Iterator[None]:
    """Keeps new readers out of a step folder. Raises BlockingIOError if it has one."""
    with ExitStack() as stack:
        try:
            lock = stack.enter_context((folder / META_FILE).open("r+b"))  # NFS locks only what is open for writing
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise
        except OSError:  # a file system without locks
            pass
        yield


def check_size(path: Path, saved: StoredFile, role: str) -> None:
    with reading(path):
        if not path.is_file():
            raise Damaged(f"{path} is missing: it is {role}. Copy the whole folder, with every folder in it.")
        size = path.stat().st_size
    if size != saved.bytes:
        state = "truncated" if size < saved.bytes else "damaged"
        raise Damaged(f"{path} is {state}: it has {size:,} bytes, but was saved with {saved.bytes:,}.")


def check_bytes(path: Path, saved: StoredFile) -> None:
    with reading(path):
        if checksum(path) != saved.crc32:
            raise Damaged(f"{path} is damaged: its bytes have changed since it was saved.")


def copy_tokenizer(tokenizer: Path | None, folder: Path) -> dict[str, StoredFile]:
    """Puts a synced copy into a step folder or an export, and returns its files by name."""
    if tokenizer is None:
        return {}
    copy_folder(tokenizer, copy := folder / TOKENIZER_FOLDER)
    sync_tree(copy)
    return {
        file.name: StoredFile(bytes=file.stat().st_size, crc32=checksum(file))
        for file in sorted(copy.iterdir())
        if not file.name.startswith(".")  # what a file manager or NFS leaves there may change or go
    }


def write_rank(folder: Path, rank: int, parts: Mapping[str, Part], remove_redundancy: bool) -> RankRecord:
    """Writes and syncs one rank's file."""
    written = {name: part for name, part in parts.items() if not (remove_redundancy and part.redundant)}
    path = rank_file(folder, rank)
    path.parent.mkdir()
    # MindSpore's own tools read these two keys.
    metadata = {"format": "ms", "remove_redundancy": str(remove_redundancy)}
    crc = write_tensors(path, {name: part.tensor for name, part in written.items()}, metadata)
    sync(path.parent)

    def entry(name: str, part: Part) -> StoredTensor:
        piece = StoredPiece(offset=part.offset, size=part.tensor.info.shape, ranks=[rank])
        return StoredTensor(shape=part.shape, dtype=part.tensor.info.dtype, pieces=[piece] if name in written else [])

    return RankRecord(
        file=StoredFile(bytes=path.stat().st_size, crc32=crc),
        tensors={name: entry(name, part) for name, part in parts.items()},
    )


def seal(folder: Path, step: int, meta: Mapping[str, Any], ranks: Sequence[RankRecord], tokenizer: Path | None) -> None:
    """Adds `meta.json` and the tokenizer to a folder in which every rank has written its file."""
    names = sorted({name for rank in ranks for name in rank.tensors})
    tensors = {name: _join(name, [rank.tensors[name] for rank in ranks if name in rank.tensors]) for name in names}
    files, tokenizer_files = [rank.file for rank in ranks], copy_tokenizer(tokenizer, folder)
    record = CheckpointRecord(
        format_version=FORMAT_VERSION,
        step=step,
        run=dict(meta),
        run_crc32=run_checksum(step, dict(meta)),
        files=files,
        tensors=tensors,
        tokenizer_files=tokenizer_files,
        contents_crc32=contents_checksum(files, tensors, tokenizer_files),
    )
    write_record(folder / META_FILE, record)
    sync(folder / META_FILE)
    sync(folder)


def _join(name: str, views: Sequence[StoredTensor]) -> StoredTensor:
    holders: dict[tuple[Shape, Shape], list[int]] = {}
    for piece in (piece for view in views for piece in view.pieces):
        holders.setdefault((piece.offset, piece.size), []).extend(piece.ranks)
    pieces = [StoredPiece(offset=offset, size=size, ranks=ranks) for (offset, size), ranks in holders.items()]
    tensor = StoredTensor(shape=views[0].shape, dtype=views[0].dtype, pieces=pieces)
    if any((view.shape, view.dtype) != (tensor.shape, tensor.dtype) for view in views) or not _is_whole(tensor):
        raise CheckpointError(f"The ranks' parts of {name} do not make up the whole, so the checkpoint is not saved.")
    return tensor


def _is_whole(tensor: StoredTensor) -> bool:
    return tiles(tensor.shape, [(piece.offset, piece.size) for piece in tensor.pieces])
