"""Each state-space memory on two ranks, through the real partitioner, against one process."""

import pytest

from dragon_ms.config import parse_config
from dragon_ms.planning.rehearsal import rehearse, shrink
from tests.model.memory_harness import MEMORIES
from tests.tiers import rare

JOB = {"use_parallel": True, "runner_config": {"batch_size": 2}, "runner_wrapper": {"use_clip_grad": True}}
MODEL = {"n_layer": 1, "n_embd": 10, "n_head": 2, "dropout": 0.1}
CHANGES = {
    "neurons": {"parallel_config.model_parallel": 2},
    "heads": {"parallel_config.model_parallel": 2, "parallel_config.model_parallel_axis": "heads"},
    "sequence": {"parallel_config.model_parallel": 2, "parallel_config.use_seq_parallel": True},
    "context": {"parallel_config.context_parallel": 2},
    "pipeline": {"parallel_config": {"pipeline_stage": 2, "micro_batch_num": 2}, "model.model_config.n_layer": 2},
    "recompute": {"recompute_config.recompute": True},
    "carried": {"training": {"tbptt_chunk_size": 8, "tbptt_persist_across_steps": True}},
    "plain": {"model.model_config.fused_kernels": False},
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("memory", "layout"),
    [
        rare("rwkv8", "context"),
        ("rwkv8", "neurons+plain"),
        rare("rwkv8", "heads+carried"),
        ("mamba1", "pipeline+recompute"),
        rare("mamba1", "neurons+plain"),
        ("mamba2", "context"),
        rare("mamba2", "neurons+plain"),
        ("mamba3", "sequence+carried"),
    ],
)
def test_two_ranks_train_like_one_process(memory, layout, tmp_path):
    overrides = {key: value for word in layout.split("+") for key, value in CHANGES[word].items()}
    config = parse_config({**JOB, "model": {"model_config": {**MODEL, **MEMORIES[memory]}}}, overrides)
    comparison = rehearse(shrink(config, steps=2).replace(do_eval=False), tmp_path)
    assert comparison.agrees, comparison
