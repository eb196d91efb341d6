import numpy as np

from dragon_ms.ops.core.reference import Array


def forward(values: Array) -> Array:
    return np.array([np.vdot(values, values)])
