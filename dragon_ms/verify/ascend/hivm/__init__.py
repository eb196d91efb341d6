"""A checker for the Ascend compiler's output. It needs NumPy and ml_dtypes, and nothing else of this project.

The compiler miscompiles some valid kernels without a word, so its output, HIVM with on-chip addresses and flags
already planned, is executed here and compared with the reference. This is our model of those operations and not
Huawei's simulator. It has one cube core and two vector cores a program, on-chip memories of the 910B's sizes that
start as NaN, and the flags between cores. It runs each core's pipes in program order, so it cannot see a race inside
one core, and it uses NumPy's rounding and transcendental functions. An operation that it does not know is an error.
"""

from dragon_ms.verify.ascend.hivm.buffers import ON_CHIP_BYTES, Fault
from dragon_ms.verify.ascend.hivm.machine import Traffic, run
from dragon_ms.verify.ascend.hivm.report import cube_products, on_chip_bytes, scalar_loops
from dragon_ms.verify.ascend.hivm.syntax import Module, parse

__all__ = [
    "ON_CHIP_BYTES",
    "Fault",
    "Module",
    "Traffic",
    "cube_products",
    "on_chip_bytes",
    "parse",
    "run",
    "scalar_loops",
]
