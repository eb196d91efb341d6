"""Random numbers that are a function of their counters, so that any one can be had without those before it."""

import numpy as np

GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)


def draw_below(bound: int, seed: int, *counters: np.ndarray | int) -> np.ndarray:
    """Uniform int64 values in [0, bound), in the broadcast shape of the counters (at least one axis)."""
    state = mix(np.array([seed % 2**64], np.uint64))
    for counter in counters:
        state = mix(state + (np.atleast_1d(counter).astype(np.uint64) + np.uint64(1)) * GOLDEN_GAMMA)
    return (state % np.uint64(bound)).astype(np.int64)


def mix(state: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser."""
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))
