"""Conventions of the references.

Each operator's `reference.py` has `forward` and `backward` in NumPy, written to be obviously right. They take float64
arrays. `backward` takes the same arguments and then the outputs' gradients, and returns the inputs' gradients.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def relative_error(actual: Array, expected: Array) -> float:
    """The largest difference over the largest expected value; infinite if anything is not finite."""
    error = np.abs(actual - expected).max(initial=0) / max(np.abs(expected).max(initial=0), 1e-30)
    return float(error) if np.isfinite(error) and actual.shape == expected.shape else np.inf
