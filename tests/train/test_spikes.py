"""ZClip against the paper's formulas, and MindFormers' skip of a batch by its gradient's norm."""

import numpy as np
import pytest

from dragon_ms.checkpoint import open_checkpoint
from dragon_ms.config import parse_config
from dragon_ms.config.training.optimization import ZClip
from dragon_ms.errors import ConfigError
from dragon_ms.train.optim.spikes import NormHistory
from tests.train.conftest import flags_of, records
from tests.train.tiny import batch_of, snapshot, tiny_config

ZCLIP = {"enabled": True, "warmup_steps": 3, "z_threshold": 1.5, "alpha": 0.8}
THRESHOLD = 50
GUARDED = {"zclip": ZCLIP, "use_skip_data_by_global_norm": True, "global_norm_spike_threshold": THRESHOLD}
JOB = {"runner_wrapper": GUARDED, "optimizer": {"betas": [0, 0.9], "weight_decay": 0.1}}


def clipped(norms, alpha, z_threshold, warmup_steps, enabled):
    """Algorithm 1 of arXiv 2504.02507, with its reciprocal rule."""
    results = list(norms[:warmup_steps])
    mean, variance = np.mean(results), np.var(results)
    for norm in norms[warmup_steps:]:
        z = (norm - mean) / (np.sqrt(variance) + 1e-6)
        results.append(mean + z_threshold**2 / z * np.sqrt(variance) if z > z_threshold else norm)
        mean = alpha * mean + (1 - alpha) * results[-1]
        variance = alpha * variance + (1 - alpha) * (results[-1] - mean) ** 2
    return results, mean, variance


def test_the_statistics_are_the_papers():
    norms, history, settings = np.random.default_rng(0).lognormal(0, 0.7, 200), NormHistory(), ZClip(enabled=True)
    for norm in norms:
        history.observe(norm, settings)
    results, mean, variance = clipped(norms, **settings.to_mapping())
    assert (np.array(results) < norms).sum() > 5
    assert (history.mean, history.variance) == pytest.approx((mean, variance), rel=1e-4)


def test_the_graph_clips_and_skips(shared_step):
    """With beta1 0, the first moment is the gradient as the optimizer saw it."""
    step, norms, seen = shared_step(tiny_config(JOB, vocab_size=259)), [], []
    for number, factor in enumerate([1, 2, 1.5, 1, 8, 1e4, 1, 6], 1):
        batch, before = batch_of(np.random.default_rng(number).integers(259, size=(2, 17))), snapshot(step)
        result = step(batch | {"loss_factors": np.full((2, 16), factor, np.float32)}, number, 1e-3)
        after = snapshot(step)
        assert result.skipped == (result.grad_norm >= THRESHOLD) == (factor == 1e4)
        if result.skipped:
            np.testing.assert_equal(after, before)
            continue
        norms.append(result.grad_norm)
        seen.append(np.sqrt(sum(np.square(after[name]).sum() for name in after if name.startswith("adam_m."))))

    np.testing.assert_allclose(seen, clipped(norms, **ZCLIP)[0], rtol=1e-4)
    assert seen[4] < norms[4] / 2
    assert (step.counters()["updates"], step.counters()["zclip"]["count"]) == (7, 7)


def test_a_fresh_process_resumes_with_the_statistics(assert_resumes):
    assert_resumes([2, 5], *flags_of(**JOB), fresh=True)
    assert open_checkpoint("broken").meta["counters"]["zclip"]["count"] == 10


def test_spikes_in_a_row_stop_the_run_even_across_a_resume(train, job):
    flags = flags_of(use_skip_data_by_global_norm=True, monitor_config={"global_norm_spike_threshold": 1e-3})
    flags += ["--monitor_config.global_norm_spike_count_threshold", 3, "--resume_training"]
    assert "Step 2 was skipped: its gradient has a norm of" in "".join(train("run", *flags, "--max_steps", 2)[1:])
    assert "norm was at least 0.001 in 3 steps in a row, up to step 3" in train("run", *flags, status=2).err
    assert [record["skipped"] for record in records(job / "run").values()] == [True] * 3


def test_mindformers_keys_reach_the_wrapper():
    def read(job, *overrides):
        wrapper = parse_config(job, overrides).runner_wrapper
        return wrapper.use_skip_data_by_global_norm, wrapper.global_norm_spike_threshold

    skip = {"use_skip_data_by_global_norm": True}
    monitor = {"monitor_on": True, "check_for_global_norm": False, "global_norm_spike_threshold": 2.0}
    theirs = skip | {"monitor_config": monitor}
    assert read(theirs) == read({"runner_wrapper": skip, "monitor_config": monitor}) == (True, 2)
    assert read(theirs, "runner_wrapper.global_norm_spike_threshold=9") == (True, 9)
    assert read(parse_config({}).to_mapping(), "use_skip_data_by_global_norm=true") == (True, 3)
    assert read(theirs, "use_skip_data_by_global_norm=false", "monitor_config.monitor_on=false") == (False, 3)
    with pytest.raises(ConfigError, match="state monitor"):
        read(theirs, "monitor_config.local_loss_format=log")
    with pytest.raises(ConfigError, match="keep one of them"):
        read({"use_skip_data_by_global_norm": False, "runner_wrapper": skip})
