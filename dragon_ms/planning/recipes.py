"""Fits a shipped YAML file to a cluster, keeping its global batch."""

import itertools
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import dragon_ms.config
from dragon_ms.config import Config, derive_config
from dragon_ms.config.load import parse_document
from dragon_ms.config.loader.errors import validate
from dragon_ms.config.loader.section import nearest
from dragon_ms.config.merge import read_with_bases
from dragon_ms.errors import ConfigError
from dragon_ms.parallel.layout import MESH_KEYS, SUGGESTIONS, Layout, nearest_meshes, new_run_faults, split_batch

RECIPE_FOLDER = Path(dragon_ms.config.__file__).parent / "recipes"


@dataclass(frozen=True)
class Cluster:
    """The devices, and how the model is to be split over them. None keeps the recipe's own, as far as it fits."""

    nodes: int = 1
    devices_per_node: int | None = None
    tensor: int | None = None
    pipeline: int | None = None
    virtual_pipeline: int | None = None
    context: int | None = None
    sequence: bool | None = None


def recipe_files() -> dict[str, Path]:
    """The shipped files but for their bases, by names such as `ascend/pretrain`."""
    files = (file for file in sorted(RECIPE_FOLDER.glob("*/*.yaml")) if file.parent.name != "base")
    return {str(file.relative_to(RECIPE_FOLDER).with_suffix("")): file for file in files}


def find_recipe(name: str) -> Path:
    """A recipe by its full name, by its last part alone (Ascend's first), or a YAML file of the user's."""
    if name.endswith((".yaml", ".yml")) and Path(name).is_file():
        return Path(name)
    files = recipe_files()
    names = {file.stem: file for file in reversed(files.values())} | files
    if (wanted := name.removeprefix("configs/").removesuffix(".yaml")) not in names:
        guess = nearest(wanted, names)
        raise ConfigError(
            f"There is no recipe {name}. {f'Did you mean {guess}? ' * bool(guess)}`dragon recipe` lists them."
        )
    return names[wanted]


def fit_recipe(file: Path, cluster: Cluster) -> tuple[dict[str, Any], Config]:
    """The file's settings with its bases merged in and its layout changed, as plain values and checked."""
    document = read_with_bases(file)
    recipe = validate(Config, document.values, document.origins)
    config = parse_document(document, _changes(recipe, cluster))
    if faults := new_run_faults(config):
        workers = math.prod(getattr(config.parallel_config, key) for key in MESH_KEYS)
        working = (sizes for sizes in nearest_meshes(config, workers) if _fits(recipe, cluster, sizes))
        flags = "  --tensor_parallel {1} --context_parallel {2} --pipeline_parallel {3}"
        lines = [flags.format(*sizes) for sizes in itertools.islice(working, SUGGESTIONS)]
        raise ConfigError("\n".join([*faults, *(["The nearest layouts that work:", *lines] if lines else [])]))
    Layout.from_config(config)
    return document.values, config


def _fits(recipe: Config, cluster: Cluster, mesh: tuple[int, ...]) -> bool:
    _, tensor, context, stages = mesh
    try:
        changes = _changes(recipe, replace(cluster, tensor=tensor, context=context, pipeline=stages))
        return not new_run_faults(derive_config(recipe, changes))
    except ConfigError:
        return False


def _changes(config: Config, cluster: Cluster) -> dict[str, Any]:
    old = Layout.from_config(config)
    devices = cluster.nodes * (cluster.devices_per_node or old.size)
    data, tensor, context, stages = _mesh(old, cluster, devices)
    batch, micro_batches = _split_batch(config, data, stages)
    if cluster.sequence and tensor == 1:
        raise ConfigError("--sequence_parallel splits tokens over the tensor-parallel ranks; add --tensor_parallel 2.")
    changes: dict[str, Any] = {"runner_config.batch_size": batch}
    if stages == 1 or "gradient_accumulation_steps" in config.runner_config.model_fields_set:
        changes["runner_config.gradient_accumulation_steps"] = micro_batches if stages == 1 else 1
    if config.training.target_effective_batch_size and (data, stages) != (old.data, old.stages):
        changes["training.target_effective_batch_size"] = None  # it counts one replica's rows
    if devices == 1 and not config.use_parallel and not cluster.virtual_pipeline:
        return changes
    changes["use_parallel"] = devices > 1
    changes["parallel_config"] = {
        "data_parallel": data,
        "model_parallel": tensor,
        "context_parallel": context,
        "pipeline_stage": stages,
        "micro_batch_num": micro_batches if stages > 1 else 1,
        "use_seq_parallel": tensor > 1 and (old.sequence if cluster.sequence is None else cluster.sequence),
    }
    if devices == stages and config.parallel.enable_parallel_optimizer:
        changes["parallel.enable_parallel_optimizer"] = False
    if devices > data:
        changes["parallel.parallel_mode"] = 1
    return changes | _pipeline_changes(config, old, stages, cluster.virtual_pipeline)


def _mesh(old: Layout, cluster: Cluster, devices: int) -> tuple[int, int, int, int]:
    """Data, tensor, context and pipeline sizes. Replicas take whatever devices the other three leave."""
    asked = (cluster.tensor, cluster.context, cluster.pipeline)
    replica = math.prod(filter(None, asked))
    if devices % replica:
        raise ConfigError(
            f"Tensor x context x pipeline parallelism takes {replica} devices a replica, which does not divide the "
            f"cluster's {devices}. Lower one of them, or use a multiple of {replica} devices."
        )
    spare, sizes = devices // replica, []
    for size, before in zip(asked, (old.model, old.context, old.stages), strict=True):
        if size is None:
            size = math.gcd(before, spare)
            spare //= size
        sizes.append(size)
    tensor, context, stages = sizes
    return spare, tensor, context, stages


def _split_batch(config: Config, replicas: int, stages: int) -> tuple[int, int]:
    if split := split_batch(config, replicas, stages):
        return split
    total = config.global_batch_size
    usable = [count for count in range(1, total // stages + 1) if total % count == 0]
    need = f" with a micro-batch for each of {stages} stages" * (stages > 1)
    advice = f"It allows {', '.join(map(str, usable))} replicas: change" if usable else "Change"
    raise ConfigError(
        f"The recipe's global batch of {total} rows cannot be shared by {replicas} replicas{need}. "
        f"{advice} the number of devices, or --tensor_parallel, --context_parallel or --pipeline_parallel."
    )


def _pipeline_changes(config: Config, old: Layout, stages: int, interleave: int | None) -> dict[str, Any]:
    layers = config.model_settings.n_layer
    if stages == 1 and (interleave or 1) > 1:
        raise ConfigError("--virtual_pipeline gives each pipeline stage several chunks; add --pipeline_parallel 2.")
    interleave = interleave or (1 if stages == 1 else max(1, min(old.partition.interleave, layers // stages)))
    if (stages, interleave) == (old.stages, old.partition.interleave):
        return {}
    spare = layers % (stages * interleave)
    offset = [[int(chunk * stages + stage < spare) for stage in range(stages)] for chunk in range(interleave)]
    # A table of recomputed layers is written for the old chunks. Recomputing all of them needs no more memory.
    tables = (
        key for key in ("recompute", "select_recompute") if isinstance(getattr(config.recompute_config, key), tuple)
    )
    return {
        "model.model_config.pp_interleave_num": interleave,
        "model.model_config.offset": offset if spare else 0,
        "parallel.pipeline_config.pipeline_interleave": interleave > 1,
        **{f"recompute_config.{key}": True for key in tables},
    }
