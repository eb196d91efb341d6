"""Dropout as a pure function of (seed, step, sample, position, layer, neuron).

The host hashes each token and each neuron to a key of two 15-bit halves. An element's random number is the inner
product of its two keys modulo 2**15. That needs no random state and never overflows int32, so every backend and
parallel layout drops the same elements.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dragon_ms.randomness import GOLDEN_GAMMA, mix

MODULUS = 1 << 15

_TOKEN_STREAM, _NEURON_STREAM = 1, 2


def _hash(*counters: ArrayLike) -> NDArray[np.int32]:
    """30 well-mixed bits for each element of the broadcast counters."""
    state = np.zeros(1, np.uint64)
    for counter in counters:
        state = mix(state + np.asarray(counter).astype(np.uint64) + GOLDEN_GAMMA)
    return (state >> np.uint64(34)).astype(np.int32)


def token_keys(seed: int, step: int, samples: ArrayLike, length: int) -> NDArray[np.int32]:
    """[B, T] keys for the rows with these indices in the step's global batch."""
    keys = _hash(_TOKEN_STREAM, seed, step, np.asarray(samples)[:, None], np.arange(length))
    return keys | 1  # an odd low half makes a token's numbers uniform over the neurons


def neuron_keys(layer: int, heads: int, per_head: int) -> NDArray[np.int32]:
    """[H, N] keys for one layer."""
    keys = _hash(_NEURON_STREAM, layer, np.arange(heads * per_head).reshape(heads, per_head))
    return keys | MODULUS  # an odd high half makes a neuron's numbers uniform over the tokens


def drop_below(rate: float) -> int:
    """Elements whose number is below this are dropped."""
    return round(rate * MODULUS)


def keep_mask(tokens: NDArray[np.int32], neurons: NDArray[np.int32], rate: float) -> NDArray[np.bool_]:
    """[H, B, T, N]: which elements survive."""
    token_high, token_low = np.divmod(tokens[None, :, :, None], MODULUS)
    neuron_high, neuron_low = np.divmod(neurons[:, None, None, :], MODULUS)
    return (token_low * neuron_low + token_high * neuron_high) % MODULUS >= drop_below(rate)
