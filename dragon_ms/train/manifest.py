"""config.json: a run's resolved settings in burn_dragon's schema, with what really ran added at the end."""

import json
import os
import platform
from collections.abc import Mapping
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from dragon_ms.checkpoint.durable import write_whole
from dragon_ms.checkpoint.run_folder import MANIFEST_FILE
from dragon_ms.config import Architecture, Config
from dragon_ms.config.parallel import ParallelConfig
from dragon_ms.model.low_bit import report as low_bit
from dragon_ms.model.manifest import model_spec, state_layout

Json = dict[str, Any]

BACKEND_NAMES = {"CPU": "cpu", "GPU": "cuda", "Ascend": "ascend"}
_OPTIMIZER_NAMES = {"AdamW": "adamw", "BitNetAdamW": "bitnet_published", "Muon": "muon_hybrid_exp"}
_OVERRIDE_KEYS = (
    *("n_layer", "n_embd", "n_head", "mlp_internal_dim_multiplier", "language_head", "latent_total", "initialization"),
    *("sequence_kernel", "mamba", "residual_connector", "attention_residual", "block_attention_residual"),
    *("latent_fanout_schedule", "relu_threshold", "dropout", "normalization", "fused_kernels", "block_size"),
    *("rollout_fast_steps_per_slow_step", "rotary_embedding", "y_neuron_recurrence", "clocked_slow_memory"),
    *("summary_memory", "mhc", "quant", "rho"),
)
_CACHE_KEYS = ("enabled", "policy", "reuse_across_backward", "max_inflight_microbatches", "eviction", "transport_dtype")
_METRICS = (
    ("Loss", "train", "numeric"),
    ("Loss", "valid", "numeric"),
    ("Learning Rate", "train", "numeric"),
    ("device", "train", "text"),
    ("device", "valid", "text"),
)


def build_manifest(
    config: Config,
    operators: Mapping[str, str] | None = None,
    data_fingerprint: str | None = None,
    nodes: int = 1,
    autotune_report: Json | None = None,
) -> Json:
    """`operators` maps each operator to the form in which it runs. A plan has neither that nor data."""
    settings, override = config.training_model_settings, config.sequence_kernel_override
    mesh = config.parallel_config if config.use_parallel else ParallelConfig()
    rows = config.runner_config.batch_size
    passes = config.global_batch_size // rows // mesh.data_parallel
    model = model_spec(settings)
    every = config.loss_monitor.per_print_times
    return {
        "run_name": config.output_dir.resolve().name,
        "backend_name": BACKEND_NAMES[config.context.device_target],
        "arch_version": f"{model['arch']}_v1",
        "shard_layout_version": 1,
        "block_size": settings.seq_length,
        "seed": config.seed,
        "training_batch_size": rows,
        "training_gradient_accumulation_steps": passes,
        "training_effective_batch_size": rows * passes,
        "training_checkpoint_interval_iters": config.checkpoint_monitor.save_checkpoint_steps,
        "training_execution_form": _execution_form(config, mesh),
        "training_launch_mode_requested": config.launch_mode,
        **({"training_sequence_kernel_override": override.as_written()} if override else {}),
        "optimizer_spec": _optimizer_spec(config),
        "overrides": _overrides(config.model_settings),
        "model_spec": model | low_bit.model_entries(settings),
        "parallel_spec": _mesh_spec(config, mesh) | _collective_spec(nodes) | _pipeline_spec(config, mesh),
        "kernel_spec": _kernel_spec(settings, operators) | low_bit.kernel_entries(config, operators),
        "state_layout": state_layout(settings),
        "metrics_sink": {
            "family": "language_bdh_burn_train_v1",
            "entries": [
                {"name": name, "split": split, "value_kind": kind, "every_steps": every}
                for name, split, kind in _METRICS
            ],
        },
        **({"startup_autotune": autotune_report} if autotune_report else {}),
        "precision": _precision(config),
        "versions": {"python": platform.python_version(), **_versions("dragon_ms", "mindspore", "numpy")},
        "data_fingerprint": data_fingerprint,
        "operator_backends": dict(operators or {}),
    }


def write_manifest(folder: Path, manifest: Json) -> None:
    write_json(folder / MANIFEST_FILE, manifest)


def write_json(path: Path, record: Json) -> None:
    write_whole(path, json.dumps(record, indent=2) + "\n")


def _execution_form(config: Config, mesh: ParallelConfig) -> str:
    if mesh.pipeline_stage > 1:
        return "pipeline"
    return "tbptt" if config.training.tbptt_chunk_size else "default_stateful"


def _optimizer_spec(config: Config) -> Json:
    optimizer, final = config.optimizer, config.optimizer.weight_decay_final
    follows_bitnet, mode = config.lr_schedule.type == "bitnet", optimizer.schedule_mode
    bitnet_mode = "hybrid" if mode == "hybrid" else "bitnet_b158_reference"
    return {
        "name": _OPTIMIZER_NAMES[optimizer.type],
        "learning_rate": config.lr_schedule.learning_rate,
        "weight_decay": optimizer.weight_decay,
        **({} if final is None else {"weight_decay_final": final}),
        "schedule_mode": bitnet_mode if follows_bitnet else "bdh_reference",
    }


def _overrides(settings: Architecture) -> Json:
    stated = settings.to_mapping(stated_only=True)
    stated["block_size"] = stated.get("seq_length")
    if "sequence_kernel" in stated:
        stated["sequence_kernel"] = model_spec(settings)["sequence_kernel"]
    return {key: stated.get(key) for key in _OVERRIDE_KEYS}


def _mesh_spec(config: Config, mesh: ParallelConfig) -> Json:
    world_size = mesh.data_parallel * mesh.model_parallel * mesh.context_parallel * mesh.pipeline_stage
    shards_optimizer = world_size > mesh.pipeline_stage and config.parallel.enable_parallel_optimizer
    if mesh.model_parallel > 1:
        mode = "hybrid_2d" if mesh.data_parallel > 1 else "tensor_parallel_neuron"
    else:
        mode = "single" if world_size == 1 else "fsdp" if shards_optimizer else "ddp"
    return {
        "mode": mode,
        "world_size": world_size,
        "data_parallel_size": mesh.data_parallel,
        "tensor_parallel_size": mesh.model_parallel,
        "tensor_parallel_axis": "neuron",
        "tensor_parallel_partition": "head_aligned" if mesh.model_parallel_axis == "heads" else "contiguous",
        "fsdp_enabled": shards_optimizer,
        "checkpoint_format": "sharded_v2" if world_size > 1 else "unsharded_v1",
    }


def _collective_spec(nodes: int) -> Json:
    """From msrun's environment. Its workers reach each other through the scheduler's one port."""
    host, port = os.environ.get("MS_SCHED_HOST"), os.environ.get("MS_SCHED_PORT")
    launched = bool(host and port)
    return {
        "collective_num_nodes": nodes if launched else None,
        "collective_global_address": f"{host}:{port}" if launched else None,
        "collective_node_address": os.environ.get("MS_WORKER_IP", host) if launched else None,
        "collective_data_service_port": int(port) if host and port else None,
    }


def _pipeline_spec(config: Config, mesh: ParallelConfig) -> Json:
    enabled, pipeline = mesh.pipeline_stage > 1, config.parallel.pipeline_config
    chunks = config.model_settings.pp_interleave_num if enabled and pipeline.pipeline_interleave else 1
    return {
        "pipeline_enabled": enabled,
        "pipeline_stage_count": mesh.pipeline_stage,
        "pipeline_virtual_stages_per_rank": chunks,
        "pipeline_schedule": "gpipe" if pipeline.pipeline_scheduler == "gpipe" else "interleaved_1f1b",
        "pipeline_microbatches": mesh.micro_batch_num if enabled else 1,
        "pipeline_partition": "layer_contiguous",
        "pipeline_activation_checkpointing": bool(config.recompute_config.recompute),
        "pipeline_shared_weight_sync": "all_reduce_per_step",
        "pipeline_communication": pipeline.communication,
        **{f"pipeline_cache_{key}": getattr(pipeline.cache, key) for key in _CACHE_KEYS},
    }


def _kernel_spec(settings: Architecture, operators: Mapping[str, str] | None) -> Json:
    fused = any(form != "plain" for form in operators.values()) if operators else settings.fused_kernels is not False
    return {
        "sequence_kernel": model_spec(settings)["sequence_kernel"],
        "fused_kernels_enabled": fused,
        "rollout_fast_steps_per_slow_step": settings.fast_steps,
        "wgpu_fused_core_recurrent": None,
        "wgpu_fused_core_rollout": None,
    }


def _precision(config: Config) -> Json:
    asked = config.model_settings.compute_dtype
    emulated = asked != "float32" and config.context.device_target == "CPU"
    return {
        "requested": asked,
        "operands": asked,
        "products": "float32" if emulated else asked,
        "master_weights": "float32",
        "state": low_bit.state_precision(config.model_settings),
        "loss_scale": "dynamic" if config.loss_scale.dynamic else config.loss_scale.loss_scale_value,
    }


def _versions(*packages: str) -> Json:
    found: Json = dict.fromkeys(packages)
    for package in packages:
        try:
            found[package] = version(package)
        except PackageNotFoundError:  # a checkout that is run without being installed
            continue
    return found
