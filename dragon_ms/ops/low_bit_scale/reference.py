import numpy as np

from dragon_ms.ops.low_bit import SCALE_FACTORS, SMALLEST_SCALE
from dragon_ms.ops.low_bit_scale import LowBitScaleSpec
from dragon_ms.ops.reference import Array


def forward(spec: LowBitScaleSpec, weight: Array) -> Array:
    return np.array([max(SCALE_FACTORS[spec.bits] * np.abs(weight).mean(), SMALLEST_SCALE)])
