"""Runs an operator's Triton form against its plain form in graph mode, on this process's device, and times both.

A fault on an NPU can hang or spoil the whole process, so `in_child` runs the trial in a process of its own.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import pickle
import signal
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path
from typing import TYPE_CHECKING

from dragon_ms import runtime
from dragon_ms.config.run import ContextSettings
from dragon_ms.ops.ascend.calls import Call
from dragon_ms.ops.ascend.cases import Case, worst_error
from dragon_ms.ops.backends import form_class

if TYPE_CHECKING:
    from dragon_ms.ops.ascend.graph_check import CaseGraph

# Of each tensor's largest value. Both forms round, so these are wider than those against the reference.
TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 4e-2}
TIME_LIMIT = 600  # seconds, compilation included
_TIMED_RUNS = 3
_ANSWER = "outcome.json"


@dataclasses.dataclass(frozen=True)
class Outcome:
    failure: str | None = None  # why the kernels cannot be trusted
    error: float | None = None
    triton_ms: float | None = None  # forward and backward
    plain_ms: float | None = None
    device: str | None = None


def _graph(form: str, case: Case) -> CaseGraph:
    from dragon_ms.ops.ascend.graph_check import CaseGraph

    cell = form_class(case.spec.operator, form)
    assert cell is not None
    return CaseGraph(cell(case.spec), case)


def _milliseconds(graph: CaseGraph) -> float:
    return 1000 * min(timeit.repeat(graph.run, number=1, repeat=_TIMED_RUNS))


def here(call: Call) -> Outcome:
    """Compares the forms on the call and its companions, and times them on the call alone."""
    tolerance, worst, times = TOLERANCES[call.spec.compute_dtype], 0.0, []
    for each in (call, *call.companions()):
        case = each.case(coarse=True)
        graphs = _graph("triton", case), _graph("plain", case)
        error, name = worst_error(*(graph.results() for graph in graphs))
        if error > tolerance:
            return Outcome(f"its {name} is off the plain form's by {error:.1e} ({each}), and {tolerance:g} is allowed")
        worst = max(worst, error)
        if each is call:
            times = list(map(_milliseconds, graphs))
    return Outcome(None, worst, times[0], times[1])


def in_child(call: Call, context: ContextSettings, time_limit: float = TIME_LIMIT) -> Outcome:
    """Never raises: whatever goes wrong is the outcome's failure."""
    beside_the_job = context.replace(max_device_memory=runtime.ALL_FREE_MEMORY)  # which holds some of the device
    try:
        with tempfile.TemporaryDirectory() as folder:
            answer = Path(folder, _ANSWER)
            child = subprocess.run(
                [sys.executable, "-m", __name__],
                input=pickle.dumps((call, beside_the_job)),
                capture_output=True,
                cwd=folder,
                env=runtime.child_environment(),
                timeout=time_limit,
                check=False,
            )
            if answer.exists():
                return Outcome(**json.loads(answer.read_text()))
    except subprocess.TimeoutExpired:
        return Outcome(f"its self-test did not end within {time_limit:g} seconds")
    except OSError as error:
        return Outcome(f"its self-test could not start: {error}")
    if child.returncode < 0:
        return Outcome(f"its self-test crashed: {signal.strsignal(-child.returncode)}")
    last_words = child.stderr.decode(errors="replace").strip().splitlines()[-1:]
    return Outcome(f"its self-test ended with status {child.returncode}: {''.join(last_words)}")


def _device_name(context: ContextSettings) -> str | None:
    with contextlib.suppress(RuntimeError):  # not worth failing a trial for
        return str(runtime.import_mindspore().hal.get_device_name(context.device_id))
    return None


def _serve() -> None:
    try:
        call, context = pickle.load(sys.stdin.buffer)
        runtime.configure(context)
        outcome = dataclasses.replace(here(call), device=_device_name(context))
    except Exception as error:
        cause = next(filter(None, str(error).splitlines()), "")
        outcome = Outcome(f"its self-test raised {type(error).__name__}: {cause}")
    Path(_ANSWER).write_text(json.dumps(dataclasses.asdict(outcome)))


if __name__ == "__main__":
    _serve()
