"""CANN's operators in NumPy, with the types and ranks that its manual gives for the 910B (Atlas A2)."""

from dragon_ms.virtual.device.operators.aclnn import ACLNN
from dragon_ms.virtual.device.operators.aclop import run_aclop
from dragon_ms.virtual.device.operators.checks import store

__all__ = ["ACLNN", "run_aclop", "store"]
