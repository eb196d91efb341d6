"""Weights as a MindSpore `.ckpt` file, which `mindspore.load_checkpoint` reads."""

from collections.abc import Iterator
from pathlib import Path

from dragon_ms.checkpoint.formats.protobuf import messages
from dragon_ms.checkpoint.stored_model import StoredModel
from dragon_ms.checkpoint.tensor_file import raw_bytes
from dragon_ms.checkpoint.tensors import LazyTensor
from dragon_ms.errors import CheckpointError
from dragon_ms.files.durable import new_output

CHUNK_BYTES = 1 << 24
"""A protobuf message ends at 2 GiB, so a tensor is a run of messages with one tag."""

_TYPE_NAMES = {"float32": "Float32", "float16": "Float16", "bfloat16": "BFloat16"}


def write_ckpt(model: StoredModel, path: Path, dtype: str = "float32") -> None:
    """Writes each weight under its Parameter's name and shape, one at a time."""
    if path.suffix != ".ckpt":
        raise CheckpointError(f"{path} must end in .ckpt, in lower case, or MindSpore will not load it.")
    with new_output(path) as staged, staged.open("wb") as file:
        for name, tensor in model.lazy_weights(dtype, export_shapes=False).items():
            file.writelines(_messages(name, tensor))


def _messages(name: str, tensor: LazyTensor) -> Iterator[bytes]:
    content = raw_bytes(tensor.load())
    for start in range(0, len(content), CHUNK_BYTES):
        checkpoint = messages("checkpoint").Checkpoint()
        part = checkpoint.value.add(tag=name).tensor
        part.dims.extend(tensor.info.shape)
        part.tensor_type = _TYPE_NAMES[tensor.info.dtype]
        part.tensor_content = bytes(content[start : start + CHUNK_BYTES])
        yield checkpoint.SerializeToString()
