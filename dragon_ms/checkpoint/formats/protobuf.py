"""MindSpore's own message classes for .ckpt and strategy files, without the seconds that importing MindSpore takes."""

import importlib.util
import os
import sys
from functools import cache
from pathlib import Path
from types import ModuleType


@cache
def messages(proto: str) -> ModuleType:
    """The module that MindSpore generated from `checkpoint` or `node_strategy`."""
    name = f"mindspore.train.{proto}_pb2"
    if name in sys.modules:
        return sys.modules[name]
    os.environ.setdefault("PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION", "python")  # as MindSpore does: its modules need it
    package = importlib.util.find_spec("mindspore")
    assert package and package.origin
    spec = importlib.util.spec_from_file_location(name, Path(package.origin).parent / "train" / f"{proto}_pb2.py")
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)  # not in sys.modules, where it would keep MindSpore from loading it
    spec.loader.exec_module(module)
    return module
