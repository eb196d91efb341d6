"""PyTorch's files, through PyTorch. No code is run from one."""

import pickle
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from dragon_ms.checkpoint.tensors import LazyTensor, TensorInfo
from dragon_ms.errors import CheckpointError

TORCH_SUFFIXES = (".pt", ".pth", ".bin")
_SAFE_TORCH = (2, 6)  # before it, a crafted file runs code in spite of weights_only (CVE-2025-32434)
_DEEPEST = 4


class _StandIn:
    """Takes the place of a trainer's own class, such as its configuration, and keeps the attributes."""

    def __init__(self, *_: Any) -> None:
        self.state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state


def read_torch(path: Path) -> Any:
    """What the file holds, with its tensors as LazyTensors and its objects as dictionaries."""
    torch = _torch(path)
    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < _SAFE_TORCH:
        needed = ".".join(map(str, _SAFE_TORCH))
        raise CheckpointError(
            f"{path} is not read, because PyTorch {torch.__version__} may run code from it. "
            f"Upgrade with `pip install 'torch>={needed}'`, or use a .safetensors file."
        )
    try:
        return _plain(torch, _load(torch, path), _DEEPEST)
    except pickle.UnpicklingError as error:
        raise CheckpointError(f"{path} holds more than tensors and settings. Save model.state_dict().") from error
    except Exception as error:  # a damaged file raises whatever its unpickler meets
        raise CheckpointError(f"{path} is cut short, damaged or not a PyTorch file. Copy it again.") from error


def write_torch(path: Path, tensors: Mapping[str, LazyTensor], name: Path) -> None:
    """`name` is the file's in messages."""
    torch = _torch(name)
    state = {
        key: torch.from_numpy(tensor.load().astype(np.float32)).to(getattr(torch, tensor.info.dtype))
        for key, tensor in tensors.items()
    }
    with path.open("wb") as file:
        torch.save(state, file)


def _load(torch: Any, path: Path) -> Any:
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        if not zipfile.is_zipfile(path):  # the format before PyTorch 1.6 does not list its classes
            raise
        foreign = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        with torch.serialization.safe_globals([(_StandIn, name) for name in foreign]):
            return torch.load(path, map_location="cpu", weights_only=True)


def _plain(torch: Any, value: Any, depth: int) -> Any:
    value = getattr(value, "state", None) if isinstance(value, _StandIn) else value
    if torch.is_tensor(value):
        info = TensorInfo(tuple(value.shape), str(value.dtype).removeprefix("torch."))
        return LazyTensor(info, lambda: value.detach().float().numpy().astype(info.numpy_dtype))
    if isinstance(value, dict):
        return {str(key): _plain(torch, inner, depth - 1) for key, inner in value.items()} if depth else {}
    return value


def _torch(path: Path) -> Any:
    try:
        import torch
    except ImportError as error:
        raise CheckpointError(f"{path} needs PyTorch: `pip install torch`, or use a .safetensors file.") from error
    return torch
