"""Decides, on a device, which operators run their Triton kernels: those that have just matched the plain form there."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from dragon_ms import runtime
from dragon_ms.config.training.run import ContextSettings
from dragon_ms.ops.backends.ascend import trial
from dragon_ms.ops.backends.ascend.calls import Piece
from dragon_ms.ops.backends.ascend.trial import Outcome
from dragon_ms.ops.core.spec import OperatorSpec

logger = logging.getLogger(__name__)

Gather = Callable[[Any], list[Any]]
"""Takes this rank's JSON value and returns every rank's."""


@dataclass(frozen=True)
class Verdict:
    spec: str
    form: str
    reason: str | None = None  # why the plain form runs
    error: float | None = None  # these three are the largest of any rank
    triton_ms: float | None = None
    plain_ms: float | None = None


class Untried:
    """Admits every kernel that can be launched. For a graph that is compiled but never run."""

    def objection(self, spec: OperatorSpec, declined: str | None, must_be_faster: bool) -> str | None:
        return declined


class Autotuner:
    """Every rank must ask about the same specs in the same order. `kept` is the `record` of the run being resumed.

    A rank that `tries` runs the trials, with their logs in `logs`, and the others take its word. Without `races`,
    kernels that match run however slow they are.
    """

    def __init__(
        self,
        context: ContextSettings,
        piece: Piece | None = None,
        gather: Gather = lambda value: [value],
        kept: Iterable[dict[str, Any]] = (),
        logs: Path | None = None,
        tries: bool = True,
        races: bool = True,
    ) -> None:
        self._context, self._piece, self._gather = context, piece or Piece(), gather
        self._logs, self._tries, self._races = logs, tries, races
        self._kept = {entry["spec"]: Verdict(**entry) for entry in kept}
        self._verdicts: dict[OperatorSpec, Verdict] = {}

    def record(self) -> list[dict[str, Any]]:
        """The verdicts so far, as JSON."""
        return [asdict(verdict) for verdict in self._verdicts.values()]

    def objection(self, spec: OperatorSpec, declined: str | None, must_be_faster: bool) -> str | None:
        """Why the kernels may not run `spec`, or None if they may. `declined` is the form's own objection."""
        if spec not in self._verdicts:
            self._verdicts[spec] = self._judge(spec, declined, must_be_faster and self._races)
        return self._verdicts[spec].reason

    def _judge(self, spec: OperatorSpec, declined: str | None, must_be_faster: bool) -> Verdict:
        earlier = self._kept.get(repr(spec))
        if earlier and earlier.form == "plain" and must_be_faster:
            logger.info("%s keeps the plain form that this run began with", spec.operator)
            return earlier
        # Kernels that were chosen before are tried again, since the machine may have changed, but not raced again.
        outcome = self._of_all_ranks(Outcome(declined) if declined else self._try(spec))
        verdict = Verdict(repr(spec), "plain", outcome.failure, outcome.error, outcome.triton_ms, outcome.plain_ms)
        if outcome.failure:
            logger.warning("The Triton kernels of %s are not used: %s", spec.operator, outcome.failure)
            return verdict
        assert outcome.triton_ms is not None and outcome.plain_ms is not None
        times = f"{outcome.triton_ms:.1f} ms against the plain form's {outcome.plain_ms:.1f}"
        device = runtime.device_of(self._context)
        logger.info(
            "The Triton kernels of %s match to %.1e, and take %s on %s", spec.operator, outcome.error, times, device
        )
        if must_be_faster and not earlier and outcome.triton_ms >= outcome.plain_ms:
            return replace(verdict, reason=f"its kernels took {times} on {device}")
        return replace(verdict, form="triton")

    def _try(self, spec: OperatorSpec) -> Outcome:
        call = self._piece.call(spec)
        if reason := call.unsupported():
            return Outcome(reason)
        if not self._tries:
            return Outcome(None, 0, 0, 0)
        logger.info("Trying the Triton kernels of %s (%s)", spec.operator, call)
        log = self._logs and self._logs / f"trial_{len(self._verdicts)}_{spec.operator}.log"
        return trial.in_child(call, self._context, log)

    def _of_all_ranks(self, own: Outcome) -> Outcome:
        """The first failure, or else the worst figures: a step takes as long as its slowest rank."""
        outcomes = self._gather(asdict(own))
        for rank, outcome in enumerate(outcomes):
            if outcome["failure"]:
                where = f"on rank {rank}, " if len(outcomes) > 1 else ""
                return Outcome(**outcome | {"failure": where + outcome["failure"]})
        return Outcome(None, *(max(each[key] for each in outcomes) for key in ("error", "triton_ms", "plain_ms")))
