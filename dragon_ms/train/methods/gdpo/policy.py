"""The rollouts, and the batch that teaches them.

The policy loss has the gradient of a cross-entropy with one signed weight for each continuation. Those weights are
made here, so the training step needs no graph of its own for GDPO.
"""

import itertools
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np

from dragon_ms.checkpoint import together
from dragon_ms.config import Architecture, Config
from dragon_ms.config.generation import GenerationSettings
from dragon_ms.data import Batch, TrainingData
from dragon_ms.data.samples import PADDING
from dragon_ms.inference.decoding import continue_rows
from dragon_ms.inference.sampling import Sampler
from dragon_ms.parallel import World
from dragon_ms.train.methods.base import Method
from dragon_ms.train.methods.gdpo.objective import advantages, bounded, clipped_loss
from dragon_ms.train.methods.gdpo.prompts import Prompt, PromptSamples, open_prompts
from dragon_ms.train.methods.gdpo.rewards import Reward
from dragon_ms.train.optim.rates import Rates

if TYPE_CHECKING:
    from dragon_ms.train.step.train_step import StepResult, TrainStep

Episode = tuple[list[int], float, float]
"""A continuation's tokens, its hard reward and its easy reward."""


class Gdpo(Method):
    """`state` is the current rollout, for the whole global batch."""

    name = "gdpo"
    fine_tunes = True
    shown = ("hard_reward", "easy_reward")
    open_data = staticmethod(open_prompts)

    @staticmethod
    def model_settings(settings: Architecture) -> Architecture:
        return settings.without_dropout()  # a continuation must be scored as it was sampled

    def __init__(self, config: Config, step: "TrainStep", data: TrainingData, world: World) -> None:
        from dragon_ms.inference.scoring import Scorer

        assert isinstance(data.train.samples, PromptSamples)
        self._config, self._settings, self._step, self._world = config, config.training.gdpo, step, world
        self._samples, self._tokenizer = data.train.samples, data.tokenizer
        self._choices = min(data.vocab_size, data.tokenizer.vocab_size)
        self._rewards = [Reward(key, getattr(self._settings, key)) for key in ("hard_reward", "easy_reward")]
        self._score = Scorer(step.model, 1, config.training.tbptt_chunk_size)
        self._loss = 0.0
        rows = self._rows = config.global_batch_size
        self.state = {
            "continuations": np.zeros((rows, self._settings.max_new_tokens), np.int32),
            "rewards": np.zeros((2, rows)),
            "log_probabilities": np.zeros(rows),
        }

    def before_update(self, step: int, batch: Batch) -> Batch:
        settings, first = self._settings, (step - 1) * self._rows
        prompts = [self._samples.prompt(first + row) for row in self._step.rows.tolist()]
        is_new = (step - 1) % settings.updates_per_rollout == 0
        if is_new:
            self._roll_out(prompts, first)
        batch = self._batch_of(prompts)

        advantage = advantages(settings, *self.state["rewards"].reshape(2, -1, settings.group_size)).ravel()
        log_ratio = np.zeros(self._rows)
        if settings.policy_clip_range and settings.updates_per_rollout > 1:
            now = self._log_probabilities(batch)
            if is_new:
                self.state["log_probabilities"] = now
            log_ratio = now - self.state["log_probabilities"]
        self._loss, slopes = clipped_loss(settings, advantage, log_ratio)
        # The step divides by the number of scored tokens.
        factors = slopes[self._step.rows] * self._lengths().sum()
        return batch | {"loss_factors": factors[:, None].astype(np.float32)}

    def after_update(self, result: "StepResult", rates: Rates) -> Mapping[str, float]:
        hard, easy = self.state["rewards"].mean(axis=1).tolist()
        return {
            "loss": self._loss if self._settings.policy_clip_range else result.loss,
            "hard_reward": hard,
            "easy_reward": easy,
            "continuation_tokens": float(self._lengths().mean()),
        }

    def _roll_out(self, prompts: list[Prompt], first: int) -> None:
        own = together(self._world, lambda: list(self._episodes(prompts, first + self._step.rows)))
        episodes = list(itertools.chain(*self._world.gather(own)))
        continuations = np.full_like(self.state["continuations"], PADDING)
        for row, (tokens, *_) in zip(continuations, episodes, strict=True):
            row[: len(tokens)] = tokens
        self.state["continuations"] = continuations
        self.state["rewards"] = bounded(np.array([rewards for _, *rewards in episodes]).T)

    def _episodes(self, prompts: list[Prompt], numbers: np.ndarray) -> Iterator[Episode]:
        """A row's draws depend on its number alone, so every layout samples alike."""
        for rows in self._step.micro_batches:
            samplers = [Sampler(GenerationSettings(), self._config.seed, int(n), self._choices) for n in numbers[rows]]
            for prompt, tokens in zip(prompts[rows], self._continue(prompts[rows], samplers), strict=True):
                before, whole = (self._tokenizer.decode(prompt.ids + more, stop_at_eos=False) for more in ([], tokens))
                hard, easy = (reward(prompt, whole[len(before) :]) for reward in self._rewards)
                yield tokens, hard, easy

    def _continue(self, prompts: list[Prompt], samplers: list[Sampler]) -> list[list[int]]:
        """Each row up to and including its end-of-document token."""
        rows, end = [list[int]() for _ in prompts], [self._tokenizer.eos_id]
        stream = continue_rows(self._step.model, [prompt.ids for prompt in prompts], samplers)
        for tokens in itertools.islice(stream, self._settings.max_new_tokens):
            for row, token in zip(rows, tokens, strict=True):
                if row[-1:] != end:
                    row.append(token)
            if all(row[-1:] == end for row in rows):
                break
        return rows

    def _batch_of(self, prompts: list[Prompt]) -> Batch:
        """This rank's rows. Only the continuations are scored."""
        rules = self._samples.rules
        tokens = np.full((len(prompts), rules.seq_length + 1), PADDING, np.int32)
        for row, prompt, more in zip(tokens, prompts, self.state["continuations"][self._step.rows], strict=True):
            row[: len(prompt.ids) + len(more)] = [*prompt.ids, *more]
        batch = rules.batch(tokens)
        batch["loss_mask"] *= np.arange(1, rules.seq_length + 1) >= np.array([[len(prompt.ids)] for prompt in prompts])
        return batch

    def _log_probabilities(self, batch: Batch) -> np.ndarray:
        rows = ({name: column[[row]] for name, column in batch.items()} for row in range(len(self._step.rows)))
        own = [-self._score(row)[0] for row in rows]
        return np.concatenate(self._world.gather(own))

    def _lengths(self) -> np.ndarray:
        return np.asarray((self.state["continuations"] != PADDING).sum(axis=1))
