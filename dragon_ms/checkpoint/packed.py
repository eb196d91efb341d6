"""Packed weights in an export's `model.safetensors`.

Each is a tensor of bytes, `packed.<target>`. The metadata entry of the same name holds the rest of its record.
"""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import Field, ValidationError

from dragon_ms.checkpoint.records import Record, Size, Sizes
from dragon_ms.checkpoint.tensors import LazyTensor, TensorInfo
from dragon_ms.config import Architecture, BDHSettings
from dragon_ms.config.model.low_bit import WEIGHT_OF_TARGET
from dragon_ms.errors import CheckpointError
from dragon_ms.model.bdh.low_bit.formats import PackedWeight, quantised_weights
from dragon_ms.model.weights import weight_specs

Encoding = Literal["int8", "ternary2", "binary1"]
Tensors = dict[str, LazyTensor]

_ENCODINGS: dict[int, Encoding] = {8: "int8", 2: "ternary2", 1: "binary1"}
_KEYS = {weight: f"packed.{target}" for target, weight in WEIGHT_OF_TARGET.items()}


class PackedRecord(Record):
    encoding: Encoding
    logical_shape: Sizes
    scale: Annotated[float, Field(gt=0, le=float(np.finfo(np.float32).max))]
    len: Size
    """The number of codes."""


def pack_weights(
    settings: Architecture, masters: Tensors, ready: Mapping[str, PackedWeight]
) -> tuple[Tensors, dict[str, str]]:
    """The tensors and the metadata that take the place of the float32 `masters`, where the settings ask for packing.

    `ready` holds the weights that are packed already.
    """
    tensors, metadata = {}, {}
    for name, bits in packed_bits(settings).items():
        weight = ready.get(name) or _pack(name, masters[name].load(), bits)
        tensors[_KEYS[name]] = LazyTensor.of(weight.packed)
        record = PackedRecord(
            encoding=_ENCODINGS[bits], logical_shape=weight.shape, scale=weight.scale, len=math.prod(weight.shape)
        )
        metadata[_KEYS[name]] = record.model_dump_json()
    return tensors, metadata


def packed_bits(settings: Architecture) -> dict[str, int]:
    """The bits of each weight that an export packs."""
    if isinstance(settings, BDHSettings) and settings.quant.enable and settings.quant.inference_mode == "offline_pack":
        return quantised_weights(settings.quant)
    return {}


def open_packed(
    path: Path, settings: Architecture, tensors: Tensors, metadata: Mapping[str, str]
) -> tuple[Tensors, dict[str, PackedWeight]]:
    """The file's tensors with master weights standing in for the packed ones, and those packed weights."""
    if not (isinstance(settings, BDHSettings) and settings.quant.enable and tensors.keys() & _KEYS.values()):
        return tensors, {}
    tensors, packed = dict(tensors), {}
    for name, bits in quantised_weights(settings.quant).items():
        key, shape = _KEYS[name], weight_specs(settings)[name].export_shape
        if key not in tensors or key not in metadata:
            raise CheckpointError(f"{path} is damaged: it holds packed weights, but not {key} with its record.")
        try:
            packed[name] = _read(tensors.pop(key), metadata[key], bits, shape)
        except ValueError as error:
            raise CheckpointError(f"{path} is damaged, or does not fit its settings: {key} {error}.") from None
        tensors[name] = LazyTensor(TensorInfo(shape, "float32"), packed[name].master)
    return tensors, packed


def _pack(name: str, master: np.ndarray, bits: int) -> PackedWeight:
    if not np.isfinite(master).all():
        raise CheckpointError(f"{name} holds values that are not finite, so it cannot be packed.")
    return PackedWeight.of(master, bits)


def _read(tensor: LazyTensor, text: str, bits: int, shape: tuple[int, ...]) -> PackedWeight:
    try:
        record = PackedRecord.model_validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"has a bad record: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    count, size = math.prod(shape), math.ceil(math.prod(shape) * bits / 8)
    if record.encoding != _ENCODINGS[bits]:
        raise ValueError(f"is {record.encoding}, not {_ENCODINGS[bits]}")
    if record.logical_shape != shape or record.len != count:
        raise ValueError(f"has {record.len} codes of shape {list(record.logical_shape)}, not {list(shape)}")
    if tensor.info != TensorInfo((size,), "uint8"):
        raise ValueError(f"is {tensor.info.dtype} {list(tensor.info.shape)}, not {size} bytes")
    packed = tensor.load()
    if bits == 2 and (packed & (packed >> 1) & 0x55).any():
        raise ValueError("holds the invalid ternary code 3")
    if bits == 8 and (packed == 0x80).any():
        raise ValueError("holds the invalid code -128")
    return PackedWeight(bits, shape, record.scale, packed)
