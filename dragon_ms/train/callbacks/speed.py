"""From the seconds of a step to tokens a second and model FLOP utilisation."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from dragon_ms.config import Config
from dragon_ms.model.flops import training_flops_per_token
from dragon_ms.runtime import device_of

_FLOPS_PER_CYCLE = {"avx512f": 64, "avx2": 32, "asimd": 16}  # float32, with two multiply-add units a core
_CPUS = Path("/sys/devices/system/cpu")


@dataclass(frozen=True)
class Workload:
    """One device's share of a step."""

    samples: float
    tokens: float
    flops: float
    peak_flops: float | None  # a second
    device: str | None = None
    """An accelerator's name, which goes with every figure of its speed."""

    @classmethod
    def of(cls, config: Config, devices: int) -> "Workload":
        settings, samples = config.training_model_settings, config.global_batch_size / devices
        tokens = samples * settings.seq_length
        peak = None
        if config.loss_monitor.peak_tflops:
            peak = 1e12 * config.loss_monitor.peak_tflops
        elif config.context.device_target == "CPU" and (whole := cpu_peak_flops()):
            peak = whole / devices  # CPU ranks share one machine's cores
        flops, device = tokens * training_flops_per_token(settings, config.kernel_block_size), device_of(config.context)
        return cls(samples, tokens, flops, peak, str(device) if device else None)

    def utilisation(self, seconds: float) -> float | None:
        return self.flops / seconds / self.peak_flops if self.peak_flops else None


def cpu_peak_flops() -> float | None:
    """The nominal float32 rate of the cores that this process may use, or None where the system does not tell."""
    info, cpus = _read(Path("/proc/cpuinfo")), os.sched_getaffinity(0)
    words = set(info.split())
    per_cycle = next((flops for flag, flops in _FLOPS_PER_CYCLE.items() if flag in words), None)
    kilohertz = _read(_CPUS / f"cpu{min(cpus)}/cpufreq/cpuinfo_max_freq")
    megahertz = re.search(r"cpu MHz\s*: ([\d.]+)", info)
    hertz = 1e3 * float(kilohertz) if kilohertz else 1e6 * float(megahertz[1]) if megahertz else None
    cores = {_read(_CPUS / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in cpus}
    return len(cores) * hertz * per_cycle if hertz and per_cycle else None


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
