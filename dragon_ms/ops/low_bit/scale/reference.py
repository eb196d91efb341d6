import numpy as np

from dragon_ms.ops.core.reference import Array
from dragon_ms.ops.low_bit.common import SCALE_FACTORS, SMALLEST_SCALE
from dragon_ms.ops.low_bit.scale import LowBitScaleSpec


def forward(spec: LowBitScaleSpec, weight: Array) -> Array:
    return np.array([max(SCALE_FACTORS[spec.bits] * np.abs(weight).mean(), SMALLEST_SCALE)])
