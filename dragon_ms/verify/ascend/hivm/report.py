"""What can be read off a module without running it."""

from __future__ import annotations

import math

from dragon_ms.verify.ascend.hivm import units
from dragon_ms.verify.ascend.hivm.buffers import ELEMENTS, ON_CHIP_BYTES
from dragon_ms.verify.ascend.hivm.scalars import constant
from dragon_ms.verify.ascend.hivm.syntax import Module, Operation


def _operations(module: Module) -> list[Operation]:
    return [op for body in module.entries.values() for op in body.walk()]


def on_chip_bytes(module: Module) -> dict[str, int]:
    """The end of the highest planned buffer in each on-chip memory."""
    ends = dict.fromkeys(ON_CHIP_BYTES, 0)
    for body in module.entries.values():
        constants = {op.results[0]: constant(op) for op in body.walk() if op.name == "arith.constant"}
        for op in body.walk():
            if op.name == "hivm.hir.pointer_cast":
                bits = 1 if op.memref.element == "i1" else 8 * ELEMENTS[op.memref.element].itemsize
                end = constants[op.operands[0]] + math.ceil(math.prod(op.memref.shape) * bits / 8)
                ends[op.memref.space] = max(ends[op.memref.space], end)
    return ends


def scalar_loops(module: Module) -> int:
    """Loops that go through a buffer element by element, which is what the compiler makes of work it cannot vectorise.

    A loop over tiles that also fetches a number, such as a decay, is not one of them.
    """
    loops = 0
    for op in _operations(module):
        if op.name == "scf.for":
            names = {inner.name for inner in op.blocks[0].walk()}
            by_element = "memref.store" in names or ("memref.load" in names and not names & units.OPERATIONS.keys())
            loops += by_element and "scf.for" not in names
    return loops


def cube_products(module: Module) -> int:
    return sum(op.name == "hivm.hir.mmadL1" for op in _operations(module))
