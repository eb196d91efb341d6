"""Sequence memories. Each has a module for its Cell, and a framework-free `_spec` module that declares it."""

import importlib
from typing import TYPE_CHECKING, Protocol, cast

from dragon_ms.config.model.bdh import BDHSettings
from dragon_ms.model.declarations import StateSpec, WeightSpec

if TYPE_CHECKING:
    from dragon_ms.model.bdh.memories.base import Memory

# memory_system: (module, Cell)
MEMORIES = {
    "linear_attention": ("linear_attention", "LinearAttention"),
    "rwkv8_state_space": ("rwkv8", "Rwkv8"),
    "mamba1_selective_scan": ("mamba1", "Mamba1"),
    "mamba2_state_space_duality": ("mamba2", "Mamba2"),
    "mamba3_state_space_duality": ("mamba3", "Mamba3"),
}


class Declaration(Protocol):
    """The functions of a `_spec` module."""

    def weights(self, settings: BDHSettings) -> dict[str, WeightSpec]: ...

    def state(self, settings: BDHSettings) -> tuple[StateSpec, ...]: ...

    def flops_per_token(self, settings: BDHSettings, seq_length: int) -> int: ...


def declaration_of(settings: BDHSettings) -> Declaration:
    module, _ = MEMORIES[settings.sequence_kernel.memory_system]
    return cast(Declaration, importlib.import_module(f"{__name__}.{module}_spec"))


def cell_of(settings: BDHSettings) -> "type[Memory]":
    module, cell = MEMORIES[settings.sequence_kernel.memory_system]
    return getattr(importlib.import_module(f"{__name__}.{module}"), cell)
