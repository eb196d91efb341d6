"""Checks of a job that need none of its devices: `dragon plan` and `dragon rehearse`."""

from dragon_ms.planning.job_plan import Plan, make_plan
from dragon_ms.planning.report import plan

__all__ = ["Plan", "make_plan", "plan"]
