"""Keeps the compiled training graph on disk, so that a job that is started again skips most of its compilation.

MindSpore's cache forces all that is odd here. Only the environment switches it. It finds a graph by its place in the
order of compilation, whatever the settings were, and fixes its folder at first use: so it serves one graph a process,
which is stored under all that shaped it. And it parses the program's first file, which a notebook does not have.
"""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import mindspore as ms

from dragon_ms import native
from dragon_ms.config import Config
from dragon_ms.errors import DataError
from dragon_ms.files.cache import Cache, file_stamp

SWITCH, FOLDER = "MS_COMPILER_CACHE_ENABLE", "MS_COMPILER_CACHE_PATH"
KIND, MOST_GRAPHS = "graphs", 32
_OUTSIDE_THE_GRAPH = ("output_dir", "load_checkpoint", "resume_training")
_OUR_PROGRAMS = ("dragon", "run_dragon.py", "dragon_ms/__main__.py")  # another could change the model unseen
_folder_is_fixed = False


@contextmanager
def compile_cache(config: Config, graph: Any, inputs: Sequence[Any]) -> Iterator[None]:
    """Around the first call of `graph`. MindSpore's own variable, if the user has set it, turns this off."""
    global _folder_is_fixed
    if _folder_is_fixed or SWITCH in os.environ or not _can_cache(config):
        yield
        return
    _folder_is_fixed = True
    cache, key = Cache(), _key(config, graph, inputs)
    with tempfile.TemporaryDirectory() as scratch:
        files = Path(scratch, "rank_0", "graph_cache")
        if stored := cache.find(KIND, key):
            with suppress(OSError):  # another job has just cleared it away
                shutil.copytree(stored, files)
        os.environ.update({SWITCH: "1", FOLDER: scratch})
        try:
            yield
        finally:
            del os.environ[SWITCH], os.environ[FOLDER]
        if not stored and any(files.glob("*.mindir")):
            with suppress(DataError, OSError):  # a full disk costs the next start a few seconds, and this run nothing
                entry = cache.entry(KIND, key, partial(shutil.copytree, files, dirs_exist_ok=True))
                _drop_oldest(entry.parent)


def _program() -> Path:
    return Path(getattr(sys.modules["__main__"], "__file__", ""))


def _can_cache(config: Config) -> bool:
    is_our_program = any(map(_program().match, _OUR_PROGRAMS)) and _program().is_file()
    is_one_cpu_process = config.context.device_target == "CPU" and "MS_ROLE" not in os.environ
    # A user's parts can depend on any file, so no key would be safe.
    return is_our_program and is_one_cpu_process and config.context.mode == 0 and config.register_path is None


def _key(config: Config, graph: Any, inputs: Sequence[Any]) -> list[Any]:
    settings = {name: value for name, value in config.to_mapping().items() if name not in _OUTSIDE_THE_GRAPH}
    sources = [file_stamp(path) for path in sorted(Path(__file__).parents[2].rglob("*.py"))]
    program = ms.__version__, str(_program()), sources, native.chosen_instruction_set()
    return [settings, program, type(graph).__qualname__, [(value.shape, value.dtype) for value in inputs]]


def _drop_oldest(folder: Path) -> None:
    entries = sorted((path for path in folder.iterdir() if not path.suffix), key=lambda path: path.stat().st_mtime)
    for entry in entries[:-MOST_GRAPHS]:
        shutil.rmtree(entry)
        entry.with_suffix(".lock").unlink(missing_ok=True)
