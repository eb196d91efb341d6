"""Where a model's weights come from: the runs that trained them, oldest first, each with the step that it reached.

A run's name is a digest of what decides its result, so it needs no randomness and a repeated run has the same one.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from dragon_ms.checkpoint.records import Ancestor
from dragon_ms.checkpoint.tensor_file import raw_bytes
from dragon_ms.config.training.transfer import FROM_INTERFACE

Lineage = tuple[Ancestor, ...]
_NAME_BYTES = 8


class HasLineage(Protocol):
    @property
    def lineage(self) -> Lineage: ...


def run_lineage(identity: Mapping[str, Any], resumed: HasLineage | None, parent: HasLineage | None) -> list[Any]:
    """A run's `meta["lineage"]`. It stays the same from save to save: the last entry's step is the checkpoint's."""
    if resumed and resumed.lineage:
        *earlier, own = resumed.lineage
    else:
        earlier = list(parent.lineage if parent else ())
        own = Ancestor(run=name_of([identity, as_json(earlier)]))
    return [*([] if has_new_ends(identity) else as_json(earlier)), {"run": own.run}]


def has_new_ends(run: Mapping[str, Any]) -> bool:
    """Whether a run's embedding or head did not start as its parent's. It is then an origin, as a fresh run is."""
    transfer = run.get("init_transfer") or {}
    return any(transfer.get(key) for key in ("fresh_vocabulary", *FROM_INTERFACE))


def from_weights(weights: Iterable[np.ndarray]) -> Lineage:
    """The lineage of weights that were trained elsewhere."""
    digest = hashlib.blake2b(digest_size=_NAME_BYTES)
    for weight in weights:
        digest.update(raw_bytes(weight))
        del weight  # before the next is loaded
    return (Ancestor(run=digest.hexdigest()),)


def common_ancestry(lineages: Sequence[Lineage]) -> Lineage:
    """The lineage of the last weights from which all of these descend. It is empty if there are none."""
    shared = []
    for entries in zip(*lineages, strict=False):
        if len({entry.run for entry in entries}) > 1:
            break
        shared.append(min(entries, key=lambda entry: entry.step))
        if len({entry.step for entry in entries}) > 1:
            break
    return tuple(shared)


def name_of(facts: Any) -> str:
    return hashlib.blake2b(json.dumps(facts, sort_keys=True).encode(), digest_size=_NAME_BYTES).hexdigest()


def as_json(lineage: Iterable[Ancestor]) -> list[dict[str, Any]]:
    return [entry.model_dump(exclude=None if entry.merged else {"merged"}) for entry in lineage]


def describe_lineage(lineage: Lineage) -> str:
    return " > ".join(
        f"merge {entry.run} of {' + '.join(entry.merged)}" if entry.merged else str(entry) for entry in lineage
    )
