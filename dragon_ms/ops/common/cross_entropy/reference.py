import numpy as np

from dragon_ms.ops.common.cross_entropy import CrossEntropySpec
from dragon_ms.ops.core.reference import Array


def _log_probabilities(z: Array, head: Array) -> Array:
    logits = z @ head
    return logits - np.logaddexp.reduce(logits, -1, keepdims=True)


def forward(spec: CrossEntropySpec, z: Array, head: Array, labels: Array) -> Array:
    return -np.take_along_axis(_log_probabilities(z, head), labels[..., None], -1)[..., 0]


def backward(spec: CrossEntropySpec, z: Array, head: Array, labels: Array, d_loss: Array) -> tuple[Array, Array]:
    is_label = labels[..., None] == np.arange(spec.vocabulary)
    d_logits = (np.exp(_log_probabilities(z, head)) - is_label) * d_loss[..., None]
    return d_logits @ head.T, np.einsum("btd,btv->dv", z, d_logits)
