"""Train, convert and run BDH language models with MindSpore.

    model = dragon_ms.load("output/demo")
    logits, state = model(input_ids)
    dragon_ms.train(dragon_ms.load_config("job.yaml"))

Each name is imported on first use, so importing the package costs nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dragon_ms import train
    from dragon_ms.config import load_config
    from dragon_ms.config.registry import register
    from dragon_ms.config.training.schedules import Schedule
    from dragon_ms.data import build_dataset
    from dragon_ms.data.dataset import Dataset
    from dragon_ms.inference.generation import generate
    from dragon_ms.inference.loading import build_model, load
    from dragon_ms.train.callbacks.base import Callback

__all__ = [
    "Callback",
    "Dataset",
    "Schedule",
    "build_dataset",
    "build_model",
    "generate",
    "load",
    "load_config",
    "register",
    "train",
]

_HOMES = {
    "Callback": "train.callbacks.base",
    "Dataset": "data.dataset",
    "Schedule": "config.training.schedules",
    "build_dataset": "data",
    "build_model": "inference.loading",
    "generate": "inference.generation",
    "load": "inference.loading",
    "load_config": "config",
    "register": "config.registry",
}


def __getattr__(name: str) -> Any:
    if name == "train":
        return import_module(f"{__name__}.train")
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
