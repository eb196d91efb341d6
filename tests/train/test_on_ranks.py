"""The optimizers and GDPO on CPU ranks, against the same job in one process."""

import pytest

from dragon_ms.config import load_config, parse_config
from dragon_ms.planning.rehearsal import rehearse, shrink
from tests.tiers import rare
from tests.train.test_gdpo import GDPO, JOB, write_task
from tests.train.tiny import MODEL

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "layout",
    [
        rare(
            {
                "parallel_config": {"data_parallel": 2, "model_parallel": 2, "vocab_emb_dp": False},
                "parallel": {"enable_parallel_optimizer": True},
            }
        ),
        {"parallel_config": {"pipeline_stage": 2, "micro_batch_num": 2}},
    ],
    ids=["sliced", "pipeline"],
)
def test_muon_with_a_ramp_clipping_and_module_factors(tmp_path, layout):
    job = {
        "use_parallel": True,
        "model": {"model_config": {**MODEL, "n_layer": 2, "vocab_size": 32}},
        "optimizer": {"type": "Muon", "grad_clip_value": 0.01, "weight_decay": 0.1, "weight_decay_final": 0},
        "training": {"module_lr_scales": [{"target": name, "scale": 0.5} for name in ("output_head", "embedding")]},
    }
    comparison = rehearse(shrink(parse_config(job | layout), steps=4), tmp_path)

    assert comparison.agrees, comparison
    assert "adam_m.encoder" in comparison.tensors and "adam_v.encoder" not in comparison.tensors


def test_gdpo_with_a_group_on_each_replica(job):
    write_task(job)
    replicas = {"use_parallel": True, "parallel_config.data_parallel": 2, "parallel.parallel_mode": 0}
    shorter = {"runner_config": {"batch_size": 8, "max_steps": 4}, "optimizer.eps": 1e-3}
    gdpo = {"training.gdpo": {**GDPO, "updates_per_rollout": 2}}

    comparison = rehearse(load_config("job.yaml", JOB | replicas | shorter | gdpo), job)

    assert comparison.agrees, comparison
    assert comparison.tensors["gdpo.continuations"] == 0
