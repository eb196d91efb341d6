"""What a training method may change about a job. The trainer calls these hooks, and saves what they keep."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from dragon_ms.checkpoint import Checkpoint
from dragon_ms.config import Architecture, Config
from dragon_ms.data import Batch, Tokenizer, TrainingData
from dragon_ms.parallel import World
from dragon_ms.train.optim.rates import Rates

if TYPE_CHECKING:
    from dragon_ms.train.step.train_step import StepResult, TrainStep


class Method:
    """Its module imports no framework, since a job opens its data before MindSpore is set up."""

    name: ClassVar[str]
    """Its section under `training`, which has `enabled`, and the prefix of its tensors in a checkpoint."""
    fine_tunes: ClassVar[bool] = False
    """Whether it takes only the weights from `load_checkpoint`, and never goes on with that run."""
    shown: ClassVar[tuple[str, ...]] = ()
    """Those of its figures that the progress bar shows."""
    state: dict[str, np.ndarray]
    """All that it carries from step to step. Every rank holds the same."""

    def __init__(self, config: Config, step: "TrainStep", data: TrainingData, world: World) -> None:
        self.state = {}

    @staticmethod
    def open_data(config: Config, tokenizer: Tokenizer | None) -> TrainingData | None:
        """Its own data, in the place of `train_dataset`. `tokenizer` is a stored model's."""
        return None

    @staticmethod
    def model_settings(settings: Architecture) -> Architecture:
        """Those that the step computes with. Checkpoints keep the job's."""
        return settings

    def before_update(self, step: int, batch: Batch) -> Batch:
        """The batch to learn from. `state` must stay as it is if this raises."""
        return batch

    def after_update(self, result: "StepResult", rates: Rates) -> Mapping[str, float]:
        """Figures for the step's metrics. One named `loss` replaces the step's own."""
        return {}

    def tensors(self) -> dict[str, np.ndarray]:
        return {f"{self.name}.{key}": array for key, array in self.state.items()}

    def restore(self, checkpoint: Checkpoint) -> None:
        """A method that is turned on in mid-run starts from its first state."""
        if self.tensors().keys() <= checkpoint.tensors.keys():
            self.state = {key: checkpoint.read(f"{self.name}.{key}").copy() for key in self.state}
