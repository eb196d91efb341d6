"""The memory's state between the chunks of a sample and between steps: this rank's slices, for each micro-batch."""

from collections.abc import Mapping

import mindspore as ms
import numpy as np
from mindspore import Tensor

from dragon_ms.checkpoint import Shard
from dragon_ms.checkpoint.tensors import Reader
from dragon_ms.config.model.specs import StateSpec
from dragon_ms.inference.scoring import FlatState
from dragon_ms.parallel.layout import Layout, Place
from dragon_ms.parallel.placement import Placement


class CarriedState:
    def __init__(
        self, specs: Mapping[str, StateSpec], global_rows: int, micro_batches: int, layout: Layout, place: Place
    ) -> None:
        self.specs, self._count = dict(specs), micro_batches
        self._places = {
            name: Placement.of_axes(spec.shape(global_rows), spec.axes, layout, place) for name, spec in specs.items()
        }
        kinds = [((at.size[0] // micro_batches, *at.size[1:]), specs[name].dtype) for name, at in self._places.items()]
        # Layers share their zeros: a state is never written in place.
        zeros = {(shape, dtype): Tensor(np.zeros(shape, np.float32), getattr(ms, dtype)) for shape, dtype in set(kinds)}
        self.empty: FlatState = tuple(zeros[kind] for kind in kinds)
        self.clear()

    def clear(self) -> None:
        self.starts = [self.empty] * self._count

    def tensors(self) -> dict[str, Shard]:
        """In float32, which holds every narrower type exactly."""
        return {
            name: at.wrap(np.concatenate([state[index].asnumpy().astype(np.float32) for state in self.starts]))
            for index, (name, at) in enumerate(self._places.items())
        }

    def restore(self, read: Reader) -> None:
        def parts(name: str) -> list[Tensor]:
            values, dtype = read(name, self._places[name].box), getattr(ms, self.specs[name].dtype)
            return [Tensor(np.ascontiguousarray(part), dtype) for part in np.split(values, self._count)]

        self.starts = list(zip(*map(parts, self.specs), strict=True))
