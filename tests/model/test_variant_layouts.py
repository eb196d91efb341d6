"""Variants on several ranks: the same run as one process, and what a pipeline sends."""

import pytest

from dragon_ms.config import parse_config
from dragon_ms.planning import make_plan
from dragon_ms.planning.rehearsal import rehearse
from tests.model.cases import VARIANTS, connector, on
from tests.tiers import rare

pytestmark = pytest.mark.slow

WIDTH, LENGTH, ROWS = 16, 16, 2
MODEL = {"n_layer": 2, "n_embd": WIDTH, "n_head": 2, "latent_total": 64, "seq_length": LENGTH, "vocab_size": 4}
PIPELINE = {"pipeline_stage": 2, "micro_batch_num": 2}
CACHE = {"communication": "block_residual_cache"}
BLOCKS = {"n_layer": 4, **connector("block_attention_residual", intra_block_history_window=1, last_layers=1)}
WINDOWS = {
    "clocked_slow_memory": on(chunk_tokens=3, last_layers=1),
    "summary_memory": on(chunk_tokens=5, last_layers=1, write_trigger_token_ids=[1, 2]),
}


def job(model, mesh, pipeline=(), **sections):
    return parse_config(
        {
            "model": {"model_config": {**MODEL, "rotary_embedding": "rope", **model}},
            "train_dataset": {"data_loader": {"type": "MockDataLoader"}},
            "runner_config": {"batch_size": ROWS, "max_steps": 3},
            "optimizer": {"learning_rate": 1e-2, "eps": 1e-2},
            "generation": {"sample_after_training": False},
            "do_eval": False,
            "use_parallel": True,
            "parallel_config": mesh,
            "parallel": {"pipeline_config": dict(pipeline)},
            **sections,
        }
    )


@pytest.mark.parametrize(
    ("model", "mesh", "pipeline"),
    [
        (BLOCKS, PIPELINE, CACHE),
        rare(
            {**WINDOWS, **connector("mhc", num_streams=2, num_views=2, mhc_iters=1, mhc_tau=4.0, dropout=0.1)},
            {"data_parallel": 2},
            {},
        ),
        (
            {**VARIANTS["late_fanout"], "rollout_fast_steps": 2, **connector("attention_residual", dropout=0.1)},
            {"model_parallel": 2, "use_seq_parallel": True},
            {},
        ),
    ],
    ids=["pipeline", "data", "neurons"],
)
def test_two_ranks_train_like_one_process(model, mesh, pipeline, tmp_path):
    comparison = rehearse(job(model, mesh, pipeline), tmp_path)
    assert comparison.agrees, comparison


@pytest.mark.parametrize(
    ("pipeline", "tensors", "item_bytes"),
    [rare({}, 4, 4), (CACHE | {"cache": {"transport_dtype": "bf16"}}, 2, 2)],
    ids=["whole_history", "cache_in_bf16"],
)
def test_what_the_compiled_graph_sends(pipeline, tensors, item_bytes, tmp_path):
    """Layer 2 gets z and 3 entries. Later layers read one block and one entry, which add up to z."""
    plan = make_plan(job(BLOCKS, PIPELINE, pipeline, output_dir=str(tmp_path)))
    for stage in plan.stages:  # the first sends activations, and the second their gradients
        sent = sum(traffic.bytes for traffic in stage.traffic if traffic.operation == "Send")
        assert sent == PIPELINE["micro_batch_num"] * ROWS * LENGTH * WIDTH * tensors * item_bytes
