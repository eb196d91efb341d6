"""From rewards [prompts, group] to advantages, and from those to the clipped policy loss."""

import numpy as np

from dragon_ms.config.training.methods import GdpoSettings, HardGate

_LARGEST = float(np.finfo(np.float32).max)
_LEAST_EPSILON = 1e-12
_LARGEST_LOG_RATIO = 20


def bounded(rewards: np.ndarray) -> np.ndarray:
    """Nothing is larger than a float32, so that squares stay finite."""
    return np.asarray(np.asarray(rewards, np.float64).clip(-_LARGEST, _LARGEST))


def gated(gate: HardGate, hard: np.ndarray, easy: np.ndarray) -> np.ndarray:
    if gate.type == "off":
        return easy
    threshold = gate.threshold if gate.type == "fixed" else np.quantile(hard, gate.quantile, axis=1, keepdims=True)
    return np.where(hard < threshold, 0.0, easy)


def advantages(settings: GdpoSettings, hard: np.ndarray, easy: np.ndarray) -> np.ndarray:
    def standardised(values: np.ndarray, axis: int | None) -> np.ndarray:
        variance = values.var(axis, keepdims=True) + max(settings.norm_epsilon, _LEAST_EPSILON)
        return np.asarray((values - values.mean(axis, keepdims=True)) / np.sqrt(variance))

    hard = bounded(hard)
    easy = gated(settings.hard_gate, hard, bounded(easy))
    both = settings.hard_weight * standardised(hard, 1) + settings.easy_weight * standardised(easy, 1)
    limit = settings.advantage_clip or np.inf
    return standardised(both, None).clip(-limit, limit)


def clipped_loss(settings: GdpoSettings, advantage: np.ndarray, log_ratio: np.ndarray) -> tuple[float, np.ndarray]:
    """The loss, and its slope in each continuation's cross-entropy. `log_ratio` is new less old log-probability."""
    ratio, reach = np.exp(log_ratio.clip(-_LARGEST_LOG_RATIO, _LARGEST_LOG_RATIO)), settings.policy_clip_range
    free, held = ratio * advantage, ratio.clip(1 - reach, 1 + reach) * advantage
    moves = (free <= held) & (abs(log_ratio) <= _LARGEST_LOG_RATIO)
    scale = settings.policy_weight / advantage.size
    return -scale * float(np.minimum(free, held).sum()), scale * free * moves
