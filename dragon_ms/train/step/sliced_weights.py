"""Which ranks hold which slice of each weight, and how the slices are joined outside the graph."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops

from dragon_ms.checkpoint import Box
from dragon_ms.parallel import World
from dragon_ms.parallel.placement import Placement
from dragon_ms.train.optim.optimizer import WholeWeights


class SlicedWeights(WholeWeights):
    """Made by all ranks together, each from the placements of its own slices."""

    def __init__(self, own: Mapping[str, Placement], world: World) -> None:
        self._own, self._world = own, world
        self._offsets = world.gather({name: at.offset for name, at in own.items()})
        self._groups: dict[str, tuple[str, list[int]]] = {}

    def _holders(self, name: str, offset: Iterable[int]) -> list[int]:
        return [rank for rank, offsets in enumerate(self._offsets) if offsets.get(name) == list(offset)]

    def copies(self, name: str) -> int:
        """How many ranks hold this rank's slice."""
        return len(self._holders(name, self._own[name].offset))

    def placement(self, name: str) -> Placement:
        at = self._own[name]
        return replace(at, redundant=self._holders(name, at.offset)[0] != self._world.rank)

    def connect(self, names: Iterable[str]) -> None:
        """Makes the groups that `gather` needs: ranks that hold one copy of a weight between them."""
        made: dict[tuple[int, ...], str] = {}
        for name in names:
            copy = self._holders(name, self._own[name].offset).index(self._world.rank)
            offsets = {tuple(offsets[name]) for offsets in self._offsets if name in offsets}
            ranks = tuple(sorted(self._holders(name, offset)[copy] for offset in offsets))
            if len(ranks) > 1:
                if ranks not in made:
                    made[ranks] = self._world.create_group(f"slices_{hash(ranks) % (1 << 64):x}", ranks)
                self._groups[name] = made[ranks], list(ranks)

    def gather(self, name: str, part: Tensor) -> Tensor:
        if name not in self._groups:
            return part
        (group, ranks), at = self._groups[name], self._own[name]
        if ms.get_context("device_target") == "CPU":
            parts, whole = self._world.gather_in(group, part.asnumpy()), np.empty(at.shape, np.float32)
        else:
            parts, whole = ops.AllGather(group)(part).reshape(len(ranks), *at.size), ops.zeros(at.shape)
        for index, rank in enumerate(ranks):
            whole[replace(at, offset=tuple(self._offsets[rank][name])).box] = parts[index]
        return Tensor(whole)

    def box(self, name: str) -> Box:
        return self._own[name].box
