"""Whole jobs on the kernels: their plan, their rehearsal on ranks, and the choice that a run records."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from dragon_ms.ops.ascend.toolchain import compiler_missing

pytest.importorskip("ascendnpuir", reason=compiler_missing())

from dragon_ms.config import load_config
from dragon_ms.ops.ascend import trial
from dragon_ms.ops.backends import FAST_FORM_VARIABLE
from dragon_ms.train import kernel_choice
from dragon_ms.train.planning import make_plan
from tests.train.tiny import JOB

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[3]
CONFIGS = ROOT / "configs" / "ascend"
KERNELS = dict.fromkeys(("encode", "linear_attention", "gate_decode"), "triton")


@pytest.fixture(autouse=True)
def kernels(monkeypatch, tmp_path):
    monkeypatch.setenv(FAST_FORM_VARIABLE, "triton")
    monkeypatch.chdir(tmp_path)


def manifest(folder):
    return json.loads(Path(folder, "config.json").read_text())


@pytest.mark.parametrize("file", ["bdh_800m.yaml", "pretrain.yaml"])
def test_a_plan_partitions_the_graph_that_launches_the_kernels(file, monkeypatch):
    monkeypatch.setenv("DRAGON_PLAN_LAUNCHER", "1")
    # Short rows, because MindSpore fills a host tensor for each input whenever it infers a launch's shapes.
    assert_on_kernels(make_plan(load_config(CONFIGS / file, {"model.model_config.seq_length": 64})))


def test_the_largest_job_fits_its_devices_on_the_kernels():
    plan = make_plan(load_config(CONFIGS / "bdh_800m.yaml"))

    assert_on_kernels(plan)
    assert plan.fits


def assert_on_kernels(plan):
    for stage in plan.stages:
        assert stage.operators.items() >= KERNELS.items()
        assert any((each.operation, each.across) == ("AllReduce", "model") for each in stage.traffic)


def test_two_ranks_that_share_the_neurons_match_one_process(dragon):
    layout = "--parallel_config.model_parallel", 2, "--model.model_config.n_layer", 2
    job = "--config", CONFIGS / "bdh_800m.yaml", "--runner_config.gradient_accumulation_steps", 1

    outcome = dragon("rehearse", *job, *layout, "--steps", 3, "--keep", "kept")

    assert outcome.status == 0 and "MATCH" in outcome.out, outcome.out + outcome.err
    assert "neurons 2" in outcome.out
    assert manifest("kept/ranks")["operator_backends"].items() >= KERNELS.items()


def test_a_run_records_its_choice_and_a_resume_keeps_it(dragon, monkeypatch):
    outcomes = {
        "encode": trial.Outcome(None, 1e-6, 1.0, 3.0),
        "linear_attention": trial.Outcome("its self-test crashed"),
        "gate_decode": trial.Outcome(None, 1e-6, 4.0, 3.0),
    }
    monkeypatch.setattr(trial, "in_child", lambda call, context: outcomes[call.spec.operator])
    monkeypatch.setattr(kernel_choice, "TRIED_ON", "CPU")
    data = {
        "train_dataset": {"data_loader": {"type": "MockDataLoader"}},
        "generation": {"sample_after_training": False},
    }
    Path("job.yaml").write_text(yaml.safe_dump(JOB | data))
    words = "train", "--config", "job.yaml", "--output_dir", "run", "--model.model_config.vocab_size", 32

    first = dragon(*words, "--runner_config.max_steps", 1)
    before = manifest("run")
    outcomes = dict.fromkeys(outcomes, trial.Outcome(None, 1e-6, 2.0, 3.0)) | {"encode": outcomes["gate_decode"]}
    second = dragon(*words, "--runner_config.max_steps", 2, "--resume_training", True)

    assert (first.status, second.status) == (0, 0), first.err + second.err
    assert "warning: The Triton kernels of linear_attention are not used: its self-test crashed" in first.err
    assert "take 4.0 ms against the plain form's 3.0" in Path("run/log/rank_0/info.log").read_text()
    for written in (before, manifest("run")):
        assert [written["operator_backends"][name] for name in KERNELS] == ["triton", "plain", "plain"]
        assert [entry["form"] for entry in written["kernel_trials"]] == ["triton", "plain", "plain"]


def test_the_docs_give_the_table_that_the_script_computes():
    table = subprocess.check_output([sys.executable, ROOT / "benchmarks" / "ascend_traffic.py"], text=True)

    assert table in (ROOT / "docs" / "ascend.md").read_text()
