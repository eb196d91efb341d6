"""Measures each feature's gated activity y, which the fused operators never write to memory."""

from collections.abc import Mapping

import numpy as np
from mindspore import Parameter, Tensor, nn, ops

from dragon_ms.config import BDHSettings
from dragon_ms.data import Batch
from dragon_ms.inference.scoring import Scorer
from dragon_ms.model.bdh.model import BDH
from dragon_ms.ops.backends import new_backend
from dragon_ms.ops.bdh.gate_decode.plain import probe_neurons


class _Totals(nn.Cell):
    """A probe that adds to `sums` [3, N], over heads, rows and tokens: y, |y - centre|, and 1."""

    def __init__(self, centre: Parameter, sums: Parameter) -> None:
        super().__init__(auto_prefix=False)
        self.centre, self.sums = centre, sums

    def construct(self, x: Tensor, y: Tensor) -> Tensor:
        neurons = y.shape[-1]  # fewer than N in a layer that fan-out narrows
        flat = y.reshape(-1, neurons)
        sums = ops.stack([flat.sum(0), ops.abs(flat - self.centre[:neurons]).sum(0), ops.ones(neurons) * flat.shape[0]])
        ops.assign_add(self.sums, ops.pad(sums, (0, self.centre.shape[0] - neurons)))
        return y


class ActivityMeter:
    """A twin of the model in plain operators. It reads one row at a time, from an empty state, without dropout."""

    def __init__(self, settings: BDHSettings, chunk_size: int | None) -> None:
        features = settings.latent_per_head
        self._centre = Parameter(Tensor(np.zeros(features, np.float32)), "activity_centre", requires_grad=False)
        self._sums = Parameter(Tensor(np.zeros((3, features), np.float32)), "activity_sums", requires_grad=False)
        self._twin = BDH(settings, backend=new_backend(fused_kernels=False))
        probe_neurons(self._twin, _Totals(self._centre, self._sums))
        self._read = Scorer(self._twin, 1, chunk_size)

    def __call__(self, weights: Mapping[str, np.ndarray], batch: Batch, centre: np.ndarray) -> np.ndarray | None:
        """[2, N]: the means of y and of |y - centre| over layers, heads and tokens. None where they are not finite."""
        self._twin.load_weights(weights)
        self._centre.set_data(Tensor(centre.astype(np.float32)))
        self._sums.set_data(Tensor(np.zeros(self._sums.shape, np.float32)))
        self._read(batch)
        *sums, counts = self._sums.asnumpy().astype(np.float64)
        return np.array(sums) / np.maximum(counts, 1) if counts.any() and np.isfinite(sums).all() else None
