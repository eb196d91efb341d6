"""`profile: True`: MindSpore's profile of a range of steps, in profile/rank_N."""

import logging
from typing import Any

from dragon_ms.config import Config
from dragon_ms.train.callbacks.base import Callback, StepRecord

logger = logging.getLogger(__name__)


class Profile(Callback):
    def __init__(self, config: Config, rank: int, done: int, total_steps: int) -> None:
        self._config, self._folder = config, config.output_dir / "profile" / f"rank_{rank}"
        self._steps = range(max(config.profile_start_step, done + 1), min(config.profile_stop_step, total_steps) + 1)
        self._profiler: Any = None
        if not self._steps:
            logger.warning(
                "Nothing is profiled: profile_start_step and profile_stop_step give steps %d to %d, but this launch "
                "runs steps %d to %d",
                *(config.profile_start_step, config.profile_stop_step, done + 1, total_steps),
            )

    def before_step(self, step: int) -> None:
        if self._steps and step == self._steps[0]:
            self._profiler = self._new_profiler()
            self._profiler.start()

    def after_step(self, record: StepRecord) -> None:
        if self._steps and record.step == self._steps[-1]:
            self.close()

    def close(self) -> None:
        if self._profiler is not None:
            profiler, self._profiler = self._profiler, None
            profiler.stop()
            logger.info("The profile is in %s", self._folder.resolve())

    def _new_profiler(self) -> Any:
        from mindspore import profiler

        config, activity = self._config, profiler.ProfilerActivity
        device = {"Ascend": [activity.NPU], "GPU": [activity.GPU], "CPU": []}[config.context.device_target]
        # Collectives are recorded from level 1 on.
        level = profiler.ProfilerLevel.Level1 if config.profile_communication else profiler.ProfilerLevel.Level0
        return profiler.profile(
            activities=[activity.CPU, *device],
            profile_memory=config.profile_memory,
            start_profile=False,
            on_trace_ready=profiler.tensorboard_trace_handler(str(self._folder.resolve())),
            experimental_config=profiler._ExperimentalConfig(profiler_level=level),
        )
