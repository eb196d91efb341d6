"""Runs a module: control flow, the cores of a program, and the flags through which they wait for each other."""

from __future__ import annotations

from collections import Counter
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dragon_ms.verify.ascend.hivm import scalars, units
from dragon_ms.verify.ascend.hivm.buffers import ELEMENTS, ON_CHIP_BYTES, Buffer, Fault, unwritten
from dragon_ms.verify.ascend.hivm.syntax import Block, Module, Operation

VECTOR_CORES = (0, 1)

# What orders the pipes inside one core, which run in program order here, or only sets up the hardware.
_NO_EFFECT = {
    "annotation.mark",
    *(f"hivm.hir.{name}" for name in ("set_flag", "wait_flag", "pipe_barrier", "set_mask_norm", "set_ffts_base_addr")),
}

Steps = Generator[None, None, list[Any]]  # pauses while it waits for another core


@dataclass
class Traffic:
    """Bytes moved between the cores and global memory."""

    tensors: int = 0
    workspace: int = 0  # tiles on their way between the cube and the vector cores


@dataclass
class _Program:
    index: int
    traffic: Traffic
    computes: bool
    flags: Counter[tuple[int, int, bool]] = field(default_factory=Counter)  # (flag, vector core, towards the cube)
    signals: int = 0


class _Core:
    def __init__(self, program: _Program, vector_core: int | None) -> None:
        self.program, self.vector_core = program, vector_core
        self.values: dict[str, Any] = {}
        self.memory: dict[str, np.ndarray] = {}

    def run(self, block: Block, arguments: Sequence[Any]) -> Steps:
        values = self.values
        values.update(zip(block.arguments, arguments, strict=True))
        for op in block.operations:
            if op.name in _NO_EFFECT:
                continue
            operands = [values[name] for name in op.operands]
            if op.name in scalars.OPERATIONS:
                results = [scalars.OPERATIONS[op.name](op, *operands)]
            elif op.name in ("scf.yield", "func.return"):
                return operands
            elif op.name == "scf.for":
                results = operands[3:]
                for index in range(*operands[:3]):
                    results = yield from self.run(op.blocks[0], [index, *results])
            elif op.name == "scf.if":
                results = yield from self.run(op.blocks[0 if operands[0] else 1], [])
            elif op.name in ("hivm.hir.sync_block_set", "hivm.hir.sync_block_wait"):
                results = yield from self._signal(op, operands)
            else:
                results = [self._device(op, operands)]
            values.update(zip(op.results, results, strict=False))
        return []

    def _signal(self, op: Operation, operands: list[Any]) -> Steps:
        """The cube signals both vector cores and waits for both; a vector core speaks for itself."""
        static, waits, flags = op.find(r"static_flag_id = (\d+)"), op.name.endswith("wait"), self.program.flags
        on_cube = self.vector_core is None
        cores = VECTOR_CORES if self.vector_core is None else (self.vector_core,)
        keys = [(int(static) if static else operands[0], core, on_cube == waits) for core in cores]
        while waits and not all(flags[key] for key in keys):
            yield
        for key in keys:
            flags[key] += -1 if waits else 1
        self.program.signals += 1
        return []

    def _device(self, op: Operation, operands: list[Any]) -> Any:
        if op.name == "hivm.hir.get_block_idx":
            return self.program.index
        if op.name == "hivm.hir.get_sub_block_idx":
            return self.vector_core
        if op.name == "hivm.hir.pointer_cast":
            space, shape = op.memref.space, scalars.resolved(op.memref.shape, iter(operands[1:]))
            if space not in self.memory:
                self.memory[space] = unwritten(ON_CHIP_BYTES[space])
            return Buffer.at(self.memory[space], space, operands[0], ELEMENTS[op.memref.element], shape)
        if op.name not in units.OPERATIONS:
            raise NotImplementedError(f"the checker does not know {op.name}")
        if op.name in units.TRANSFERS:
            self.program.traffic.tensors += sum(end.nbytes for end in operands[:2] if end.space == "gm")
            self.program.traffic.workspace += sum(end.nbytes for end in operands[:2] if end.space == "workspace")
        if self.program.computes:
            units.OPERATIONS[op.name](op, *operands)
        return None


def _cores(entry: str) -> tuple[int | None, ...]:
    return (None,) if entry.endswith("_aic") else VECTOR_CORES if entry.endswith("_aiv") else (0,)


def _run_program(module: Module, program: _Program, arguments: list[Any], cube_first: bool) -> None:
    entries = sorted(module.entries.items(), reverse=not cube_first)
    running = [_Core(program, core).run(body, arguments) for name, body in entries for core in _cores(name)]
    while running:
        before = program.signals, len(running)
        running = [steps for steps in running if next(steps, "done") != "done"]
        if before == (program.signals, len(running)):
            raise Fault("deadlock: the cube and the vector cores wait for each other")
    if any(program.flags.values()):
        raise Fault("a flag is left set, and the next program on these cores would take it for its own")


def run(
    module: Module,
    programs: int,
    arguments: Iterable[Any],
    cube_first: bool = True,
    only_count: Iterable[int] | None = None,
) -> Traffic:
    """Runs a one-dimensional grid on NumPy arrays and numbers, in place. Raises Fault.

    Each core runs until it has to wait, the cube or the vector cores first: a missing flag shows in one of the two
    orders. `only_count` names programs whose transfers are counted without computing anything.
    """
    workspace = np.empty(module.workspace_bytes * programs, np.uint8)
    given = [Buffer.of(value) if isinstance(value, np.ndarray) else value for value in arguments]
    given = [np.float32(value) if isinstance(value, float) else value for value in given]
    bound, traffic = [0, None, Buffer.of(workspace, "workspace"), *given, programs, 1, 1], Traffic()
    with np.errstate(all="ignore"):
        for index in range(programs) if only_count is None else only_count:
            workspace[index * module.workspace_bytes :][: module.workspace_bytes] = unwritten(1)
            _run_program(module, _Program(index, traffic, computes=only_count is None), bound, cube_first)
    return traffic
