"""What a process makes of its launcher's variables, and what it settles before it joins the others."""

import os

import pytest

from dragon_ms.config import dump_config
from dragon_ms.parallel.job import stock_timeouts
from dragon_ms.run_folder.log import RunLog
from dragon_ms.runtime.launch import Launch, forget_other_jobs
from dragon_ms.train.run_modes import logger
from tests.parallel.jobs import MODEL, job, worker_variables

MSRUN = {"MS_ROLE": "MS_WORKER", "MS_WORKER_NUM": "4", "MS_SCHED_HOST": "127.0.0.1", "MS_SCHED_PORT": "8118"}


@pytest.fixture
def environment(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    return os.environ


@pytest.mark.parametrize(
    "left",
    [
        {"RANK_ID": "3"},
        {"RANK_ID": "none", "RANK_SIZE": "8", "DEVICE_ID": "3"},
        {"MS_ROLE": "MS_SCHED"},
        {"MS_WORKER_NUM": "8", "MS_SCHED_HOST": "127.0.0.1"},
        {"MS_SIMULATION_LEVEL": "1"},
        worker_variables(rank=3, size=8),
    ],
)
def test_variables_left_from_another_job_reach_neither_us_nor_mindspore(left, environment):
    environment |= left
    forget_other_jobs(wants_ranks=False)
    assert (Launch.from_environment(), left.keys() & environment.keys()) == (Launch(), set())


def test_a_worker_keeps_its_variables(environment):
    environment |= worker_variables(rank=3, size=8)
    forget_other_jobs()
    assert Launch.from_environment() == Launch(3, 8, device=3, rendezvous="127.0.0.1:8118")


def test_without_node_rank_one_worker_of_all_nodes_is_the_first(environment):
    def is_first(**variables):
        environment.pop("RANK_ID", None)
        environment.update(MSRUN | variables)
        return Launch.from_environment().is_first

    first_node = [is_first(DEVICE_ID=device, RANK_ID="0") for device in "01"]  # msrun's own 0, meant for the scheduler
    assert first_node + [is_first(DEVICE_ID=device) for device in "01"] == [True, False, False, False]


def test_the_log_takes_the_rank_that_joining_gives(tmp_path, capsys):
    with RunLog(rank=0) as log:
        log.rank = 2
        log.keep_in(tmp_path)
        logger.info("a line")
    assert ("a line" in (tmp_path / "log/rank_2/info.log").read_text(), capsys.readouterr().out) == (True, "")


@pytest.mark.parametrize(
    ("target", "given", "node", "connect"),
    [("CPU", "", 600, None), ("Ascend", "", 3600, 3600), ("Ascend", "4.5", 5, 120), ("Ascend", "9000", 9000, 7200)],
)
def test_one_time_out_serves_mindspore_and_hccl_within_their_ranges(target, given, node, connect, environment):
    environment["DRAGON_CLUSTER_TIMEOUT"] = given
    timeouts = stock_timeouts(job("data", **{"context.device_target": target}))
    assert (timeouts["MS_NODE_TIMEOUT"], timeouts.get("HCCL_CONNECT_TIMEOUT")) == (node, connect)
    assert timeouts.get("HCCL_EXEC_TIMEOUT", node) == node


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"train_dataset.data_loader": {"type": "TextDataLoader", "path": "absent.txt"}}, "absent.txt"),
        ({MODEL + "latent_total": 2**34}, "needs at least"),
    ],
)
def test_a_worker_finds_faults_of_data_and_memory_before_it_joins(
    keys, message, dragon, environment, monkeypatch, tmp_path
):
    monkeypatch.setattr("dragon_ms.parallel.join", lambda config: pytest.fail("it joined"))
    environment |= worker_variables(rank=1, size=2)
    (tmp_path / "job.yaml").write_text(dump_config(job("data", output_dir=str(tmp_path / "run"), **keys)))
    status, _, error = dragon("train", "--config", tmp_path / "job.yaml")
    assert (status, message in error, (tmp_path / "run").exists()) == (2, True, False), error
