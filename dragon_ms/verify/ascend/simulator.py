"""A Runner that compiles each kernel for the 910B and executes the compiler's output."""

from __future__ import annotations

from typing import Any

import numpy as np

from dragon_ms.ops.backends.ascend.runner import Launch, Variant, poisoned
from dragon_ms.verify.ascend import hivm
from dragon_ms.verify.ascend.lowering import CHIPS, lower


def _contents(args: list[Any]) -> list[bytes]:
    return [arg.tobytes() for arg in args if isinstance(arg, np.ndarray)]


class Simulator:
    """Runs every launch in both orders of the cores, which must agree bit for bit. Raises Rejected or Fault."""

    def __init__(self, chip: str = CHIPS[0]) -> None:
        self.chip = chip

    def empty(self, shape: tuple[int, ...], dtype: str) -> np.ndarray:
        return poisoned(shape, dtype)

    def launch(self, kernel: Any, programs: int, *args: Any, **constants: Any) -> None:
        module = lower(Variant.of(Launch(kernel, programs, args, constants)), self.chip)
        given = [arg for arg in args if arg is not None]
        copies = [arg.copy() if isinstance(arg, np.ndarray) else arg for arg in given]
        try:
            hivm.run(module, programs, given)
            if len(module.entries) > 1:
                hivm.run(module, programs, copies, cube_first=False)
                if _contents(given) != _contents(copies):
                    raise hivm.Fault("the result depends on which core runs first")
        except hivm.Fault as fault:
            raise hivm.Fault(f"{kernel.__name__} {constants}: {fault}") from None
