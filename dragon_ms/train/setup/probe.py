"""The peak memory of a job on random tokens, measured in a process that does nothing else."""

import re
from contextlib import suppress
from pathlib import Path

import numpy as np

from dragon_ms import runtime
from dragon_ms.config import Config
from dragon_ms.data.samples import SampleRules
from dragon_ms.model.init import initial_weight
from dragon_ms.parallel import World


def peak_memory(config: Config, steps: int) -> tuple[int, int]:
    """The bytes that were reserved, and those that were in use."""
    with suppress(OSError):  # if the machine runs out of memory, this process is the one to go
        Path("/proc/self/oom_score_adj").write_text("1000")
    _train_briefly(config, steps)
    if config.context.device_target == "CPU":  # not ru_maxrss, which starts at the parent's size
        resident = 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
        return resident, resident
    ms = runtime.import_mindspore()
    return ms.runtime.max_memory_reserved(), ms.runtime.max_memory_allocated()


def _train_briefly(config: Config, steps: int) -> None:
    """Fresh weights fire the most neurons, so they bound the memory of the sparse operators."""
    runtime.configure(config.context)
    from dragon_ms.train.step.train_step import make_step

    settings = config.training_model_settings
    assert settings.vocab_size
    step = make_step(config, settings, World())
    step.load_weights(lambda name, box: initial_weight(settings, name, config.seed)[box])
    random, shape = np.random.default_rng(config.seed), (config.global_batch_size, settings.seq_length + 1)
    for number in range(1, steps + 1):
        batch = SampleRules(settings.seq_length).batch(random.integers(settings.vocab_size, size=shape, dtype=np.int32))
        step(batch, number, 0.0)
    if config.do_eval:
        step.evaluate(batch)
