"""Joins BDH models along the neuron axis, and averages every weight that has no such axis.

A layer sums over neurons twice, in the memory's read and in the decoder. The joined neurons are scaled so that both
sums become means over the models, which is why a model merged with itself gives the same logits.
"""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dragon_ms.checkpoint.lineage import Lineage, as_json, common_ancestry, describe_lineage, has_new_ends, name_of
from dragon_ms.checkpoint.records import Ancestor
from dragon_ms.checkpoint.stored_model import StoredModel, tokenizer_of
from dragon_ms.checkpoint.tensors import LazyTensor, TensorInfo, stored_whole
from dragon_ms.config import BDHSettings
from dragon_ms.config.model.draws import firing_thresholds
from dragon_ms.config.model.specs import WeightSpec
from dragon_ms.errors import CheckpointError
from dragon_ms.model.weights import weight_specs

# They shaped the training, and say nothing about what the weights compute. The first model's values are kept.
_FREE_KEYS = ("latent_total", "seq_length", "dropout", "compute_dtype", "initialization.")
_KEYS_OF_LIMITS = ("relu_threshold", "y_neuron_recurrence.state_rms_cap")


class _Limits(NamedTuple):
    """The settings that are compared with activations, and so must be scaled with them. 0 stands for none."""

    x_threshold: float
    y_threshold: float
    state_rms_cap: float


class _Member(NamedTuple):
    model: StoredModel
    share: float
    """Of all the neurons. Weighting by it makes a merge of merges equal to one merge of all."""

    @property
    def limits(self) -> _Limits:
        settings = bdh_settings(self.model)
        (x, gate), recurrence = firing_thresholds(settings), settings.y_neuron_recurrence
        cap = recurrence.state_rms_cap if recurrence.enabled else None
        scale = settings.memory.x_scale(settings, self.share)
        return _Limits(x * scale, gate, (cap or 0) * scale)


def merge_models(models: Sequence[StoredModel], path: Path, *, allow_unrelated: bool = False) -> StoredModel:
    """The joined model, to be written to `path`. Each of its weights is made when it is read."""
    neurons = sum(bdh_settings(model).latent_total for model in models)
    members = [_Member(model, bdh_settings(model).latent_total / neurons) for model in models]
    if obstacle := merge_obstacle(bdh_settings(models[0])):
        raise CheckpointError(f"{models[0].path} cannot be merged: {obstacle}.")
    for member in members[1:]:
        _check_alike(members[0], member)
    lineage = _lineage(models, allow_unrelated)
    _check_tokenizers(models)
    settings = with_share(models[0], members[0].share)
    settings = settings.replace(latent_total=neurons, mlp_internal_dim_multiplier=None)
    tensors = {
        name: LazyTensor(TensorInfo(spec.shape, "float32"), partial(_join, members, name, spec))
        for name, spec in weight_specs(settings).items()
    }
    merged = StoredModel(path, settings, stored_whole(path, tensors), models[0].tokenizer_dir, recorded_lineage=lineage)
    merged.stream_length = min(model.stream_length or 0 for model in models) or None
    return merged


def bdh_settings(model: StoredModel) -> BDHSettings:
    if not isinstance(settings := model.settings, BDHSettings):
        raise CheckpointError(
            f"{model.path} is a {settings.model_type} model, which has no neurons to be joined along."
        )
    return settings


def _join(members: Sequence[_Member], name: str, spec: WeightSpec) -> np.ndarray:
    if "n" in spec.axes:
        parts = [member.model.read(name) * np.float32(spec.merge_scale(member.share)) for member in members]
        return np.concatenate(parts, spec.axes.index("n"))
    return np.sum([member.model.read(name) * member.share for member in members], 0, np.float64).astype(np.float32)


def with_share(model: StoredModel, share: float) -> BDHSettings:
    """Its settings where its neurons are this share of all, and x is scaled to suit."""
    settings, limits = bdh_settings(model), _Member(model, share).limits
    if limits.state_rms_cap:
        recurrence = settings.y_neuron_recurrence.replace(state_rms_cap=limits.state_rms_cap)
        settings = settings.replace(y_neuron_recurrence=recurrence)
    if firing_thresholds(settings) == (0, 0):
        return settings
    # Stated outright, since an estimated threshold would move with the number of neurons.
    targets = {"kind": "explicit_thresholds", "x_threshold": limits.x_threshold, "y_threshold": limits.y_threshold}
    return settings.replace(relu_threshold=0, initialization=settings.initialization.replace(firing_targets=targets))


def merge_obstacle(settings: BDHSettings) -> str | None:
    obstacles = [
        *(variant.merge_obstacle() for variant in settings.variants.values()),
        settings.memory.merge_obstacle(settings),
    ]
    return next(filter(None, obstacles), None)


def _check_alike(first: _Member, other: _Member) -> None:
    differences = first.model.settings.differences(other.model.settings)
    lines = [
        f"{key} is {ours} and {theirs}"
        for key, (ours, theirs) in differences.items()
        if not key.startswith(_FREE_KEYS + _KEYS_OF_LIMITS)
    ]
    if not lines and not np.allclose(first.limits, other.limits, rtol=1e-6, atol=0):
        lines.append("their ReLU thresholds or their state_rms_cap differ")
    if lines:
        raise CheckpointError(
            f"{first.model.path} and {other.model.path} cannot be merged: {'; '.join(lines)}. "
            "Fine-tune both from one model, and leave its settings as they are."
        )


def _check_tokenizers(models: Sequence[StoredModel]) -> None:
    first = tokenizer_of(models[0])
    for model in models[1:]:
        if (other := tokenizer_of(model)).identity != first.identity:
            raise CheckpointError(
                f"{models[0].path} and {model.path} cannot be merged: their tokenizers differ ({first}; {other}), "
                "so a token id means different things to them."
            )


def _lineage(models: Sequence[StoredModel], allow_unrelated: bool) -> Lineage:
    lineages = [model.lineage[-1:] if has_new_ends(model.meta) else model.lineage for model in models]
    shared = common_ancestry(lineages)
    if not (shared or allow_unrelated):
        origins = "".join(
            f"\n  {model.path}: {describe_lineage(own)}" for model, own in zip(models, lineages, strict=True)
        )
        raise CheckpointError(
            f"The models have no common parent, so their embeddings do not agree and cannot be averaged:{origins}\n"
            "Fine-tune each from one model with load_checkpoint, keeping its embedding and head. "
            "If they were, by another trainer, add --allow_unrelated."
        )
    name = name_of([as_json(lineage) for lineage in lineages])
    return (*shared, Ancestor(run=name, merged=[str(lineage[-1]) for lineage in lineages]))
