"""What a training method may add around the update. The loop calls these hooks, and saves what they keep."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from dragon_ms.checkpoint import Checkpoint
from dragon_ms.data import Batch
from dragon_ms.train.optim.rates import Rates

if TYPE_CHECKING:
    from dragon_ms.train.step.train_step import StepResult


class Extension:
    name: str
    """The prefix of its tensors in a checkpoint."""
    state: dict[str, np.ndarray]
    """All that it carries from step to step. Every rank holds the same."""

    def before_update(self, step: int, batch: Batch) -> Batch:
        """The batch to learn from. `state` must stay as it is if this raises."""
        return batch

    def after_update(self, result: "StepResult", rates: Rates) -> Mapping[str, float]:
        """Figures for the step's metrics."""
        return {}

    def tensors(self) -> dict[str, np.ndarray]:
        return {f"{self.name}.{key}": array for key, array in self.state.items()}

    def restore(self, checkpoint: Checkpoint) -> None:
        """A method that is turned on in mid-run starts from its first state."""
        if self.tensors().keys() <= checkpoint.tensors.keys():
            self.state = {key: checkpoint.read(f"{self.name}.{key}").copy() for key in self.state}
