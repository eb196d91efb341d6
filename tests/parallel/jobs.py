"""One tiny job, and words that change its layout: `job("neurons+sequence")`."""

from functools import partial
from pathlib import Path

from dragon_ms.config import parse_config
from dragon_ms.parallel.cpu_cluster.processes import rank_tasks, run_together
from dragon_ms.parallel.layout import Layout
from dragon_ms.train.run_modes import run

ROOT = Path(__file__).parents[2]
MODEL, MESH, SCHEDULE = "model.model_config.", "parallel_config.", "parallel.pipeline_config."
GLOBAL_BATCH = 8


# Every step is clipped, and eps is large, so that a wrongly scaled gradient changes the norm and the next loss.
JOB = {
    "model": {
        "model_config": {
            **{"n_layer": 2, "n_embd": 16, "n_head": 2, "latent_total": 64, "seq_length": 16, "vocab_size": 32},
            **{"rotary_embedding": "rope", "dropout": 0.1},
        }
    },
    "train_dataset": {"data_loader": {"type": "MockDataLoader"}},
    "runner_config": {"batch_size": 2, "max_steps": 10},
    "optimizer": {"eps": 1e-2, "learning_rate": 1e-2, "weight_decay": 0.1},
    "runner_wrapper": {"use_clip_grad": True, "max_grad_norm": 0.1},
    "use_parallel": True,
    "parallel": {"parallel_optimizer_config": {"parallel_optimizer_threshold": 0}},
    "generation": {"sample_after_training": False},
    "callbacks": [{"type": "CheckpointMonitor", "save_checkpoint_steps": 2, "remove_redundancy": True}],
}
LAYOUT_WORDS = {
    "data": {MESH + "data_parallel": 2},
    "replicas": {MESH + "data_parallel": 2, "parallel.parallel_mode": 0},
    "neurons": {MESH + "model_parallel": 2},
    "heads": {MESH + "model_parallel": 2, MESH + "model_parallel_axis": "heads"},
    "sequence": {MESH + "use_seq_parallel": True},
    "vocabulary": {MESH + "vocab_emb_dp": False},
    "context": {MESH + "context_parallel": 2},
    "context4": {MESH + "context_parallel": 4},
    "optimizer": {"parallel.enable_parallel_optimizer": True},
    "buffers": {"parallel.parallel_optimizer_config.gradient_accumulation_shard": True},
    "data4": {MESH + "data_parallel": 4},
    "pairs": {"parallel.parallel_optimizer_config.optimizer_weight_shard_size": 2},
    "pipeline": {MESH + "pipeline_stage": 2},
    "pipeline4": {MESH + "pipeline_stage": 4},
    "interleave": {MODEL + "pp_interleave_num": 2, SCHEDULE + "pipeline_interleave": True},
    "offset": {MODEL + "offset": [1, -1]},
    **{name: {SCHEDULE + "pipeline_scheduler": name} for name in ("gpipe", "seqpipe", "seqvpp", "seqsmartvpp")},
    "recompute": {"recompute_config.recompute": True},
    "select": {"recompute_config.select_recompute": True},
}
JOB_WORDS = {
    "deep": {MODEL + "n_layer": 4},
    "plain": {MODEL + "fused_kernels": False},
    "bfloat16": {MODEL + "compute_dtype": "bfloat16"},
    "carried": {
        "training": {"tbptt_chunk_size": 8, "tbptt_persist_across_steps": True, "min_logical_block_size": 64},
    },
    "gated": {
        MODEL + "gating": {"enabled": True, "layer_gains": True, "merge_predictions": True},
        MODEL + "n_layer": 3,
    },
    "zclip": {
        "runner_wrapper": {"use_clip_grad": False, "zclip": {"enabled": True, "warmup_steps": 2, "z_threshold": 1}}
    },
    "mamba2": {MODEL + "sequence_kernel": "mamba2_state_space_duality", MODEL + "mamba": {"headdim": 16}},
    "transformer": {
        "model.model_config": {
            **{"model_type": "telechat3", "num_hidden_layers": 2, "hidden_size": 16, "num_attention_heads": 2},
            **{"intermediate_size": 32, "seq_length": 16, "vocab_size": 32},
        }
    },
    "ternary": {MODEL + "quant": {"enable": True, "protocol": "bitnet_b158"}, "runner_config.max_steps": 3},
    "bitnet": {"optimizer.type": "BitNetAdamW"},
    "muon": {
        "optimizer": {"type": "Muon", "grad_clip_value": 0.01, "weight_decay_final": 0},
        "runner_wrapper.use_clip_grad": False,
        "runner_wrapper.max_grad_norm": 1.0,
        "training.module_lr_scales": [{"target": "shared_lowrank_decoder", "scale": 0.5}],
    },
}


def job(words="", **top_level):
    """Every layout has the same global batch, so one run alone is the reference for many."""
    overrides = {}
    for word in filter(None, words.split("+")):
        overrides |= (LAYOUT_WORDS | JOB_WORDS)[word]
    passes = GLOBAL_BATCH // 2 // overrides.get(MESH + "data_parallel", 1)
    has_stages = MESH + "pipeline_stage" in overrides
    key = MESH + "micro_batch_num" if has_stages else "runner_config.gradient_accumulation_steps"
    return parse_config(JOB, {key: passes, **overrides, **top_level})


def without_layout(words):
    return "+".join(word for word in words.split("+") if word in JOB_WORDS)


def worker_variables(rank, size):
    """What `msrun` sets for a worker of a job on one node."""
    numbers = dict.fromkeys(("RANK_ID", "MS_NODE_ID", "DEVICE_ID"), str(rank)) | {"MS_WORKER_NUM": str(size)}
    return numbers | {"MS_ROLE": "MS_WORKER", "MS_SCHED_HOST": "127.0.0.1", "MS_SCHED_PORT": "8118"}


def train(config, **environment):
    """Runs the job on as many CPU ranks as its layout has."""
    logs = config.output_dir.with_suffix(".logs")
    run_together(rank_tasks(partial(run, config), Layout.from_config(config).size, logs, **environment))
    return config.output_dir
