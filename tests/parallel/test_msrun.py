"""Jobs under MindSpore's real launcher."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from dragon_ms.checkpoint import open_checkpoint
from dragon_ms.config import dump_config, load_config
from dragon_ms.planning.rehearsal import compare
from tests.parallel.jobs import MESH, MODEL, ROOT, job, train
from tests.tiers import rare

pytestmark = pytest.mark.slow


def family_of(launcher):
    family = [launcher.pid]
    for pid in family:
        with suppress(OSError):
            for children in Path(f"/proc/{pid}/task").glob("*/children"):
                family += map(int, children.read_text().split())
    return family


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def with_our_python():
    return os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}


@pytest.fixture
def start():
    """Starts a job through the shipped launcher. Whatever a failed test leaves running is ended."""
    launchers = []

    def launch(config, workers):
        file = config.output_dir.with_suffix(".yaml")
        file.write_text(dump_config(config))
        port = free_port()
        arguments = [f"{ROOT / 'run_dragon.py'} --config {file}", workers, port, file.with_suffix(".logs"), True, 600]
        command = [ROOT / "scripts/msrun/single_node.sh", *map(str, arguments)]
        launchers.append(subprocess.Popen(command, cwd=file.parent, env=with_our_python()))
        return launchers[-1]

    yield launch
    for pid in (pid for launcher in launchers if launcher.poll() is None for pid in family_of(launcher)):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


@pytest.mark.exhaustive
def test_the_pretraining_layout_matches_one_process_and_resumes_on_two_ranks_and_one(start, tmp_path):
    def pretraining(name, **keys):
        small = {MODEL + "n_embd": 16, MODEL + "latent_total": 128, MODEL + "seq_length": 16}
        small |= {MODEL + "compute_dtype": "float32", MESH + "micro_batch_num": 2, "context.device_target": "CPU"}
        small |= {"train_dataset.data_loader": {"type": "MockDataLoader"}, "runner_config.max_steps": 10}
        small |= {"optimizer.eps": 1e-3, "runner_wrapper.max_grad_norm": 0.1, "generation.sample_after_training": False}
        small |= {"parallel.parallel_optimizer_config.parallel_optimizer_threshold": 0}
        small |= {"callbacks.CheckpointMonitor.save_checkpoint_steps": 5, "output_dir": str(tmp_path / name)}
        return load_config(ROOT / "configs/ascend/pretrain.yaml", small | keys)

    assert start(pretraining("eight"), 8).wait() == 0
    alone = train(pretraining("alone", use_parallel=False))
    comparison = compare(tmp_path / "eight", alone)
    assert (comparison.agrees, len(comparison.figures)) == (True, 21), comparison

    resume = {"load_checkpoint": str(tmp_path / "eight/checkpoint/step_00000005")}
    resume |= {"resume_training": True, "auto_trans_ckpt": True}
    two = {MESH + "data_parallel": 1, MESH + "pipeline_stage": 1, "runner_config.gradient_accumulation_steps": 4}
    for config in (pretraining("two", **resume, **two), pretraining("one", **resume, use_parallel=False)):
        comparison = compare(train(config), alone)
        assert (comparison.agrees, len(comparison.figures)) == (True, 11), comparison


def test_plain_data_parallelism_runs_on_the_stock_collectives(start, trained, tmp_path):
    assert start(job("data", output_dir=str(tmp_path / "run")), 2).wait() == 0
    assert not (tmp_path / "run/strategy").exists()  # the partitioner took no part
    assert compare(tmp_path / "run", trained("")).agrees


@pytest.mark.exhaustive
def test_the_command_that_recipe_prints_trains(dragon, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.yaml").write_text(dump_config(job("replicas", output_dir="run", **{"runner_config.max_steps": 2})))
    launcher, *words = dragon("recipe", "mine.yaml", "--output", "job.yaml").out.partition("Run it:")[2].split()

    subprocess.run([launcher, "--master_port", str(free_port()), *words], env=with_our_python(), check=True)

    assert open_checkpoint(Path("run")).step == 2


def worker_process(launcher, rank):
    """The process id of one of this launcher's workers."""
    for pid in family_of(launcher):
        with suppress(OSError):  # the scheduler may have left
            if f"RANK_ID={rank}".encode() in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0"):
                return pid
    raise AssertionError(f"no worker has rank {rank}")


@pytest.mark.parametrize("words", ["neurons", rare("data")])
def test_a_killed_worker_ends_the_job_and_the_relaunch_goes_on_from_the_last_checkpoint(words, start, tmp_path):
    folder = tmp_path / "run"
    keys = {"output_dir": str(folder), "resume_training": True, "do_eval": False}
    launcher = start(job(words, **keys, **{"runner_config.max_steps": 1000}), 2)
    while not list(folder.glob("checkpoint/step_*[0-9]")):
        assert launcher.poll() is None
        time.sleep(0.1)
    os.kill(worker_process(launcher, 1), signal.SIGKILL)
    assert launcher.wait() != 0

    def steps():
        return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]

    saved, before = max(int(path.name[5:]) for path in folder.glob("checkpoint/step_*[0-9]")), steps()
    assert len(before) - saved <= 2
    assert start(job(words, **keys, **{"runner_config.max_steps": saved + 3}), 2).wait() == 0
    assert [step["step"] for step in steps()] == list(range(1, saved + 4))
    assert steps()[:saved] == before[:saved]
    assert [step["loss"] for step in steps()[: len(before)]] == [step["loss"] for step in before]


def test_msrun_ends_when_its_workers_fail_before_they_join(tmp_path):
    """Its scheduler would wait for them for as long as --cluster_time_out."""
    (tmp_path / "job.py").write_text(
        "import os, time\n"
        "from dragon_ms.parallel.scheduler import end_with_workers\n"
        "assert os.environ['MS_ROLE'] == 'MS_SCHED'\n"
        "end_with_workers()\n"
        "time.sleep(600)\n"
    )
    command = ["msrun", "--worker_num", "2", "--local_worker_num", "2", "--master_port", str(free_port())]
    variables = with_our_python() | {"PYTHONPATH": str(ROOT)}
    assert subprocess.run([*command, "--join", "True", "job.py"], cwd=tmp_path, env=variables, timeout=200).returncode
    assert (tmp_path / "scheduler.log").read_text() == ""
