"""Imports MindSpore and sets up the device. A device that is asked for and missing is an error."""

import os
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

from dragon_ms.config.run import ContextSettings
from dragon_ms.errors import ConfigError

_DEVICE_FILES = {"Ascend": ("/dev/davinci_manager",), "GPU": ("/dev/nvidiactl", "/dev/dxg")}
_INSTEAD = (
    "To check the job on this machine, run `dragon rehearse --config FILE`; to run it here, add `--device_target CPU`."
)
_CALL_DEPTH = 10_000  # a loop over the weights nests a few calls for each, and a deep Transformer has hundreds
ALL_FREE_MEMORY = "1024GB"  # MindSpore's default. It refuses any other size that is more than the device has free
_LAUNCH_PREFIXES = ("MS_ROLE", "MS_SCHED", "MS_WORKER", "MS_NODE", "MS_SERVER", "RANK_", "OMPI_", "DRAGON_CLUSTER_JOB")
_chosen = ContextSettings()
_configured: ContextSettings | None = None


def import_mindspore() -> Any:
    """MindSpore imports Triton wherever that is installed, at a cost of 48 MB, so it is hidden for the moment."""
    os.environ.setdefault("GLOG_v", "3")  # errors only
    hides_triton = "triton" not in sys.modules
    if hides_triton:
        sys.modules["triton"] = None  # type: ignore[assignment]
    try:
        return import_module("mindspore")
    finally:
        if hides_triton:
            del sys.modules["triton"]


def child_environment() -> dict[str, str]:
    """For a process that works alone: without the launcher's variables, and able to import this very package."""
    own = {name: value for name, value in os.environ.items() if not name.startswith(_LAUNCH_PREFIXES)}
    return own | {"PYTHONPATH": os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), own.get("PYTHONPATH")]))}


def check_device(target: str) -> None:
    """Refuses a device whose driver is absent, without the seconds that importing MindSpore takes."""
    files = _DEVICE_FILES.get(target)
    if files and not any(Path(file).exists() for file in files):
        kind = "Ascend NPU" if target == "Ascend" else target
        raise ConfigError(f"device_target is {target}, but this machine has no {kind} (no {files[0]}).\n{_INSTEAD}")


def choose(context: ContextSettings) -> None:
    """Checks the device and keeps the settings for `configure`, so that other mistakes can be reported before that."""
    global _chosen
    check_device(context.device_target)
    _chosen = context


def configure(context: ContextSettings | None = None) -> None:
    """Sets the device and the execution mode. Without settings it takes the last chosen, at first the CPU."""
    global _configured
    context = context or _chosen
    if context == _configured:
        return
    target = context.device_target
    if _configured and (_configured.device_target, _configured.device_id) != (target, context.device_id):
        raise ConfigError(
            f"This process already runs on {_configured.device_target} {_configured.device_id}, and MindSpore cannot "
            f"change its device. Start a new process for {target} {context.device_id}."
        )
    choose(context)
    ms = import_mindspore()
    if _configured is None:
        _set_device(ms, context)
    ms.set_context(mode=context.mode, jit_config={"jit_level": context.jit_config.jit_level})
    ms.set_recursion_limit(_CALL_DEPTH)
    _configured = context


def _set_device(ms: Any, context: ContextSettings) -> None:
    target = context.device_target
    if target == "CPU":
        if ms.get_context("device_target") != target:  # MindSpore refuses even a repeat once an operator has run
            ms.set_device(target)
        return
    try:
        # Under msrun each worker's device follows from its rank.
        ms.set_device(target, None if "MS_ROLE" in os.environ else context.device_id)
    except (RuntimeError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        raise ConfigError(f"device_target is {target}, but MindSpore cannot use it: {cause}\n{_INSTEAD}") from error
    size = context.max_device_memory if "max_device_memory" in context.model_fields_set else ALL_FREE_MEMORY
    ms.runtime.set_memory(max_size=size, optimize_level=context.memory_optimize_level)
