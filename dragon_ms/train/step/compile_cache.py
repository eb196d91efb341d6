"""Keeps the compiled training graph on disk, so that a job that is started again skips most of its compilation.

MindSpore's cache finds a graph by its place in the order of compilation, whatever the settings were, and fixes its
folder at first use. So it is switched on for one graph a process, and that graph is stored under all that shaped it.
"""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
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
# MindSpore parses the program's first file and follows its imports, which fails for a notebook or `python -c`.
_OUR_PROGRAMS = ("dragon", "run_dragon.py", "dragon_ms/__main__.py")
_used = False


@contextmanager
def compile_cache(config: Config, forms: Mapping[str, str], graph: Any, inputs: Sequence[Any]) -> Iterator[None]:
    """Around a call of `graph`. A user who sets MindSpore's own variable, to 0 or to 1, has the say."""
    global _used
    if _used or SWITCH in os.environ or not _can_cache(config, forms):
        yield
        return
    _used = True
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


def _can_cache(config: Config, forms: Mapping[str, str]) -> bool:
    program = Path(sys.argv[0])
    is_our_program = any(map(program.match, _OUR_PROGRAMS)) and program.is_file()
    is_one_cpu_process = config.context.device_target == "CPU" and "MS_ROLE" not in os.environ
    return is_our_program and is_one_cpu_process and config.context.mode == 0 and "triton" not in forms.values()


def _key(config: Config, graph: Any, inputs: Sequence[Any]) -> list[Any]:
    settings = {name: value for name, value in config.to_mapping().items() if name not in _OUTSIDE_THE_GRAPH}
    sources = [file_stamp(path) for path in sorted(Path(__file__).parents[2].rglob("*.py"))]
    program = ms.__version__, sys.argv[0], sources, native.chosen_instruction_set()
    return [settings, program, type(graph).__qualname__, [(value.shape, value.dtype) for value in inputs]]


def _drop_oldest(folder: Path) -> None:
    entries = sorted((path for path in folder.iterdir() if not path.suffix), key=lambda path: path.stat().st_mtime)
    for entry in entries[:-MOST_GRAPHS]:
        shutil.rmtree(entry)
        entry.with_suffix(".lock").unlink(missing_ok=True)
