"""The formulas that the aclnn and the aclop operators share."""

from collections.abc import Sequence

import numpy as np

Array = np.ndarray


def sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


def log_softmax(x: Array, axis: int) -> Array:
    shifted = x - x.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def axes_of(axes: Sequence[int] | Array | None) -> tuple[int, ...] | None:
    """A reduction over no named axis is over all."""
    return None if axes is None else tuple(np.ravel(axes).tolist()) or None
