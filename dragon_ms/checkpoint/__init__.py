"""Checkpoints, exports and other formats of weights. NumPy and safetensors only."""

from dragon_ms.checkpoint.ranks import together
from dragon_ms.checkpoint.step_folder import Checkpoint
from dragon_ms.checkpoint.store import CheckpointStore, open_checkpoint
from dragon_ms.checkpoint.stored_model import StoredModel, open_model, write_export
from dragon_ms.checkpoint.tensors import Box, Shard, TensorInfo

__all__ = [
    "Box",
    "Checkpoint",
    "CheckpointStore",
    "Shard",
    "StoredModel",
    "TensorInfo",
    "open_checkpoint",
    "open_model",
    "together",
    "write_export",
]
