"""Compiles the cluster's C++ libraries against the installed MindSpore, once for each user and version."""

from __future__ import annotations

import hashlib
import importlib.metadata
import importlib.util
import os
import sysconfig
from pathlib import Path

from dragon_ms.errors import DragonError
from dragon_ms.files.cache import default_cache_dir
from dragon_ms.native.build import find_compiler, run_tool
from dragon_ms.native.cached import built_once

MINDSPORE_VERSION = "2.9.0"
SOURCES = Path(__file__).parent / "csrc"
_FLAGS = ["-std=c++17", "-shared", "-fPIC", "-pthread", "-D_GLIBCXX_USE_CXX11_ABI=0"]
_INCLUDES = [
    "",
    "third_party",
    "third_party/include",
    "third_party/robin_hood_hashing",
    "mindspore",
    "mindspore/core/include",
    "mindspore/core/mindrt",
    "mindspore/core/mindrt/include",
    "mindspore/ops",
    "mindspore/ops/include",
    "mindspore/ccsrc",
    "mindspore/ccsrc/include",
]
_LINKED = ["mindspore_core", "mindspore_common", "mindspore_hardware_abstract", "mindspore_ops_cpu"]


def check_version() -> None:
    """Refuses any MindSpore but the one whose private symbols this package uses."""
    installed = importlib.metadata.version("mindspore")
    if installed != MINDSPORE_VERSION:
        raise DragonError(
            f"Planning or running a partitioned job without devices needs MindSpore {MINDSPORE_VERSION}, and "
            f"{installed} is installed. Run: pip install mindspore=={MINDSPORE_VERSION}"
        )


def transport_library() -> Path:
    """Messages between ranks."""
    return _library("transport", ["transport.cc"], ["-O2"])


def hooks_library() -> Path:
    """Overrides that must be loaded before MindSpore."""
    check_version()
    return _library("hooks", ["hooks.cc"], ["-O2", "-ldl"])


def kernels_library() -> Path:
    """Collective kernels and the graph rewrite, which must be loaded after MindSpore and the transport."""
    check_version()
    spec = importlib.util.find_spec("mindspore")
    assert spec is not None and spec.origin is not None
    package = Path(spec.origin).parent
    includes = [SOURCES / "compat", *(package / "include" / part for part in _INCLUDES), sysconfig.get_path("include")]
    flags = ["-O1", "-w", "-DENABLE_FAST_HASH_TABLE=1", *(f"-I{folder}" for folder in includes)]
    for folder in (package / "lib", package / "lib" / "plugin"):
        flags += [f"-L{folder}", f"-Wl,-rpath,{folder}"]
    return _library("kernels", ["kernels.cc", "inline_cells.cc"], flags + [f"-l{name}" for name in _LINKED])


def _library(name: str, files: list[str], flags: list[str]) -> Path:
    recipe = hashlib.sha256(repr((MINDSPORE_VERSION, os.uname().machine, _FLAGS, flags)).encode())
    for file in [*files, "transport.h"]:
        recipe.update((SOURCES / file).read_bytes())

    def build(library: Path) -> None:
        run_tool([*find_compiler(), *_FLAGS, *(SOURCES / file for file in files), "-o", library, *flags])

    cache = default_cache_dir() / "cpu_cluster"
    return built_once("The CPU cluster", cache, f"{name}-{recipe.hexdigest()[:16]}.so", build)
