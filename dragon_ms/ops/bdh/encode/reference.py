import numpy as np

from dragon_ms.ops.bdh.encode import EncodeSpec
from dragon_ms.ops.core.reference import Array


def forward(spec: EncodeSpec, u: Array, encoder: Array) -> Array:
    return np.maximum(u @ encoder[:, None] - spec.threshold, 0)


def backward(spec: EncodeSpec, u: Array, encoder: Array, d_x: Array) -> tuple[Array, Array]:
    d_drive = d_x * (forward(spec, u, encoder) > 0)
    return np.einsum("hbtn,hdn->btd", d_drive, encoder), np.einsum("btd,hbtn->hdn", u, d_drive)
