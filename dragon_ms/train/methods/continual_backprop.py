"""Continual backpropagation (Dohare et al., 2024): the features of least utility are steadily drawn anew."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from dragon_ms.config import BDHSettings, Config
from dragon_ms.config.model.specs import Module
from dragon_ms.data import Batch, TrainingData
from dragon_ms.model.weights import initial_weight, weight_specs
from dragon_ms.parallel import World
from dragon_ms.train.methods.base import Method
from dragon_ms.train.optim.rates import Rates

if TYPE_CHECKING:
    from dragon_ms.train.step.train_step import StepResult, TrainStep

_COUPLED: tuple[Module, ...] = (
    "shared_lowrank_encoder",
    "shared_lowrank_encoder",
    "shared_lowrank_decay",
    "shared_lowrank_decoder",
)
"""`target_group_ratio` takes the mean of these groups' factors; the encoders' counts for both."""
_FOR_EACH_FEATURE = ("age", "samples", "mean", "deviation")


class ContinualBackprop(Method):
    name = "continual_backprop"

    def __init__(self, config: Config, step: "TrainStep", data: TrainingData, world: World) -> None:
        from dragon_ms.train.methods.neuron_activity import ActivityMeter

        self._config, self._settings, self._step = config, config.training.continual_backprop, step
        model = step.model.settings
        assert isinstance(model, BDHSettings)
        self._meter = ActivityMeter(model, config.training.tbptt_chunk_size)
        self._specs = {name: spec for name, spec in weight_specs(model).items() if spec.trainable and "n" in spec.axes}
        self._sample: np.ndarray | None = None
        self.state = {key: np.zeros(model.latent_per_head) for key in _FOR_EACH_FEATURE}
        self.state |= {"updates": np.zeros(1), "budget": np.zeros(1)}

    def before_update(self, step: int, batch: Batch) -> Batch:
        is_due = (self.state["updates"].item() + 1) % self._settings.sample_interval_steps == 0
        self._sample = self._meter(self._weights(), batch, self._unbiased("mean")) if is_due else None
        return batch

    def after_update(self, result: "StepResult", rates: Rates) -> Mapping[str, float]:
        if result.skipped:
            return {}
        state, decay = self.state, self._settings.utility_decay
        state["updates"] += 1
        state["age"] += 1
        if self._sample is not None:
            state["samples"] += 1
            for key, value in zip(("mean", "deviation"), self._sample, strict=True):
                state[key] = decay * state[key] + (1 - decay) * value
        if state["updates"].item() % self._settings.replace_interval_steps:
            return {}
        chosen = self._choose(rates)
        if len(chosen):
            self._replace(chosen)
        return {"replaced_features": len(chosen)}

    def utility(self) -> np.ndarray:
        """How much a feature's output varies, times how strongly it is read, over how hard it is to move."""
        weights, matrices = self._weights(), {name: spec for name, spec in self._specs.items() if "d" in spec.axes}
        sizes = {"init": np.zeros(1), "zero": np.zeros(1)}
        for name, spec in matrices.items():
            others = tuple(axis for axis, letter in enumerate(spec.axes) if letter != "n")
            sizes[spec.reset] = sizes[spec.reset] + np.abs(weights[name]).sum(others, dtype=np.float64)
        incoming, outgoing = sizes["init"], sizes["zero"]
        return np.asarray(self._unbiased("deviation") * outgoing / np.maximum(incoming, self._settings.utility_epsilon))

    def _choose(self, rates: Rates) -> np.ndarray:
        settings, budget = self._settings, self.state["budget"]
        mature = np.flatnonzero(self.state["age"] >= settings.maturity_steps)
        budget += settings.replacement_rate * self._coupling(rates) * len(mature) * settings.replace_interval_steps
        chosen = mature[np.argsort(self.utility()[mature], kind="stable")[: int(budget.item())]]
        budget -= len(chosen)
        return chosen

    def _coupling(self, rates: Rates) -> float:
        if self._settings.lr_coupling == "none":
            return 1.0
        assert self._config.lr_schedule.peak
        ratio = rates.lr / self._config.lr_schedule.peak
        if self._settings.lr_coupling == "target_group_ratio":
            ratio *= float(np.mean([rates.factor(group) for group in _COUPLED]))
        return float(ratio**self._settings.lr_coupling_power)

    def _replace(self, features: np.ndarray) -> None:
        """A new feature's decoder rows are 0, so its own activity adds nothing to the output yet."""
        arrays = {name: shard.array for name, shard in self._step.tensors().items()}
        seed = self._config.seed + 2**32 * int(
            self.state["updates"].item()
        )  # beyond every run's seed, so the values are new
        for name, spec in self._specs.items():
            where = (*[slice(None)] * spec.axes.index("n"), features)
            for key in (name, f"adam_m.{name}", f"adam_v.{name}"):
                arrays[key] = arrays[key].copy()
                arrays[key][where] = 0
            if spec.reset == "init":
                arrays[name][where] = initial_weight(self._step.model.settings, name, seed)[where]
        self._step.restore(lambda name, box: arrays[name][box], self._step.counters())
        for key in _FOR_EACH_FEATURE:
            self.state[key][features] = 0

    def _unbiased(self, key: str) -> np.ndarray:
        """Without the pull towards its first value of 0, which would count against every young feature."""
        weight = 1 - self._settings.utility_decay ** self.state["samples"]
        return np.asarray(self.state[key] / np.where(weight > 0, weight, 1))

    def _weights(self) -> dict[str, np.ndarray]:
        return {name: weight.asnumpy() for name, weight in self._step.model.weights().items()}
