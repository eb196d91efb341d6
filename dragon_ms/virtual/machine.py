"""A machine that seems to have 910Bs, as a set of environment variables."""

from __future__ import annotations

import importlib.util
import os
import secrets
import sys
from dataclasses import dataclass
from pathlib import Path

from dragon_ms.errors import ConfigError

GIB = 2**30
CHIPS = {"Ascend910B1": 64 * GIB, "Ascend910B2": 64 * GIB, "Ascend910B3": 64 * GIB, "Ascend910B4": 32 * GIB}
MOST_DEVICES = 64


@dataclass(frozen=True)
class Machine:
    devices: int = 8
    chip: str = "Ascend910B1"
    memory: int | None = None
    """Bytes of each device; unset, the chip's."""
    trace: Path | None = None
    """A folder that gets a file of launches, copies and waits from each process that opens a device."""

    def __post_init__(self) -> None:
        if self.chip not in CHIPS:
            raise ConfigError(f"There is no virtual {self.chip}. The chips are {', '.join(CHIPS)}.")
        if not 0 < self.devices <= MOST_DEVICES:
            raise ConfigError(f"A virtual machine has 1 to {MOST_DEVICES} devices, not {self.devices}.")

    def environment(self) -> dict[str, str]:
        """To lay over this process's variables, for its children. Those that get one result share its devices."""
        from dragon_ms.virtual.build import TBE_FOLDER, cache_folder, stand_in_cann

        cann = stand_in_cann()
        packages = [cann / "python", cann / TBE_FOLDER]
        if importlib.util.find_spec("triton"):
            packages.append(cann / "launcher")
        if self.trace:
            self.trace.mkdir(parents=True, exist_ok=True)
        server = {
            "devices": self.devices,
            "memory": self.memory or CHIPS[self.chip],
            "ledger": str(cache_folder() / "in_use" / secrets.token_hex(8)),
            "trace": self.trace and str(self.trace.absolute()),
        }
        root = str(Path(__file__).parents[2])
        return {
            "DRAGON_VIRTUAL_CHIP": self.chip,
            "DRAGON_VIRTUAL_DEVICES": str(self.devices),
            "DRAGON_VIRTUAL_PYTHON": sys.executable,
            "DRAGON_VIRTUAL_PROGRAM": (
                f"import sys; sys.path[0] = {root!r}; from dragon_ms.virtual.device import main; main(**{server!r})"
            ),
            "ASCEND_HOME_PATH": str(cann),
            "ASCEND_OPP_PATH": str(cann / "opp"),
            "LD_LIBRARY_PATH": _before("LD_LIBRARY_PATH", cann / "lib64"),
            "PYTHONPATH": _before("PYTHONPATH", *packages),
            "MS_DISABLE_KERNEL_BACKOFF": "1",  # an operator that would fall back on the CPU is an error
            # MindSpore maps memory as it is needed once it has read a real driver's version under /usr/local.
            "MS_ALLOC_CONF": os.environ.get("MS_ALLOC_CONF", "enable_vmm:True"),
        }


def _before(variable: str, *folders: Path) -> str:
    """Without the folders of the CANN that is set up now, which would lend what ours lacks."""
    other = os.environ.get("ASCEND_HOME_PATH")
    kept = [
        entry for entry in os.environ.get(variable, "").split(os.pathsep) if not (other and entry.startswith(other))
    ]
    return os.pathsep.join(filter(None, [*map(str, folders), *kept]))
