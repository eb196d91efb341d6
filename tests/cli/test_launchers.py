"""The launchers in scripts/msrun, against stand-ins for msrun."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

LAUNCHERS = Path(__file__).parents[2] / "scripts/msrun"


@pytest.fixture
def launch(tmp_path):
    (tmp_path / "msrun").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\nexit "$STATUS"\n')
    (tmp_path / "msrun").chmod(0o755)

    def run(script, *words, status=0):
        environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "STATUS": str(status)}
        command = [LAUNCHERS / script, *words]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)

    return run


@pytest.mark.parametrize(
    ("script", "words", "values"),
    [
        ("single_node.sh", "", "8 8 127.0.0.1 8118 0 output/msrun_log 7200"),
        ("single_node.sh", "2", "2 2 127.0.0.1 8118 0 output/msrun_log 7200"),
        ("single_node.sh", "4 9000 logs False 60", "4 4 127.0.0.1 9000 0 logs 60"),
        ("multi_node.sh", "16 8 first 9000 1 logs True 60", "16 8 first 9000 1 logs 60"),
    ],
)
def test_mindformers_arguments_reach_msrun_and_it_always_joins(launch, script, words, values):
    result = launch(script, "run_dragon.py --generation.prompt 'two words'", *words.split())
    flags = ["worker_num", "local_worker_num", "master_addr", "master_port", "node_rank", "log_dir", "cluster_time_out"]
    options = [word for flag, value in zip(flags, values.split(), strict=True) for word in (f"--{flag}", value)]
    assert result.returncode == 0
    assert result.stdout.splitlines() == [
        *options,
        "--join",
        "True",
        "run_dragon.py",
        "--generation.prompt",
        "two words",
    ]


@pytest.mark.parametrize(("words", "status"), [("--prompt 'a\nb' --url '{}'", 0), ("--url {}&b=1", 2)])
def test_a_url_in_the_command_is_neither_printed_nor_written(launch, tmp_path, words, status):
    (tmp_path / "msrun").write_text('#!/bin/sh\necho "Start worker process. Execute command: $*"\nprintf "step 1"\n')
    result = launch("single_node.sh", "job.py " + words.format("https://example.org/a?key=SECRET"))
    assert (result.returncode, result.stdout) == (status, "" if status else "Start worker process.\nstep 1\n")
    assert "SECRET" not in result.stderr + "".join(log.read_text() for log in tmp_path.rglob("*.log"))


def test_a_failed_job_fails_the_launcher_and_shows_the_workers_error_once(launch, tmp_path):
    (logs := tmp_path / "output/msrun_log").mkdir(parents=True)
    for worker in range(2):
        (logs / f"worker_{worker}.log").write_text("noise\nrun_dragon.py: error: no corpus\n")
    result = launch("single_node.sh", "run_dragon.py", status=1)
    assert result.returncode == 1
    assert result.stderr.splitlines()[1:] == ["run_dragon.py: error: no corpus"]


@pytest.mark.parametrize(
    ("script", "words", "message"),
    [
        ("single_node.sh", "job.py 8 8118", "usage"),
        ("single_node.sh", "job.py eight", "WORKERS must be a whole number"),
        ("multi_node.sh", "job.py 16 8 first 9000 2 logs True 60", "Node 2"),
    ],
)
def test_wrong_arguments_start_nothing(launch, script, words, message):
    result = launch(script, *words.split())
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr


# What matters of MindSpore's: workers in sessions of their own, a `tail` for each, and a scheduler that it waits for.
MSRUN = """
import argparse, os, signal, subprocess, sys, time
parser = argparse.ArgumentParser()
for name in "worker_num local_worker_num master_addr master_port node_rank log_dir cluster_time_out join".split():
    parser.add_argument("--" + name)
parser.add_argument("command", nargs=argparse.REMAINDER)
args = parser.parse_args()
command = [sys.executable, *args.command[args.command[0] == "python" :]]
os.environ.update(MS_SCHED_HOST=args.master_addr, MS_ROLE="MS_SCHED")
scheduler, workers, count = subprocess.Popen(command), [], int(args.local_worker_num)
for rank in range(count * int(args.node_rank), count * (int(args.node_rank) + 1)):
    os.environ.update(MS_ROLE="MS_WORKER", RANK_ID=str(rank))
    with open(f"{args.log_dir}/worker_{rank}.log", "w") as log:
        print("Start worker process", flush=True)
        workers.append(subprocess.Popen(command, start_new_session=True, stdout=log, stderr=log))
        subprocess.Popen(["tail", "-f", log.name])
signal.signal(signal.SIGINT, lambda *_: ([worker.kill() for worker in workers], sys.exit(0)))
sys.exit(any([process.wait() for process in (*workers, scheduler)]))
"""
WORKER = """
import os, pathlib, sys, time
from dragon_ms.train.stopping import StopRequest, end_with_msrun
end_with_msrun()
if os.environ["MS_ROLE"] == "MS_SCHED":
    pathlib.Path("scheduler").touch()
    sys.exit(time.sleep(60))
with StopRequest() as stop:
    pathlib.Path("started_" + os.environ["RANK_ID"]).touch()
    while not (stop.received or os.path.exists("another_node_stops")):
        time.sleep(0.01)
    time.sleep(60 if os.path.exists("disk_hangs") else 0.3)
    if os.path.exists("disk_is_full"):
        sys.exit("job: error: the disk is full")
    pathlib.Path("saved_" + os.environ["RANK_ID"]).touch()
print("job: stopped on request.", file=sys.stderr)
sys.exit(143)
"""


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


@pytest.fixture
def start(tmp_path):
    """Starts a command in a process group of its own, and waits for its two workers."""
    (tmp_path / "msrun").write_text(f"#!{sys.executable}{MSRUN}")
    (tmp_path / "msrun").chmod(0o755)
    (tmp_path / "job.py").write_text(WORKER)
    environment = os.environ | {"PATH": f"{tmp_path}:{Path(sys.executable).parent}:{os.environ['PATH']}"}
    family = []

    def hear_signals():  # a shell ignores some for what it runs in the background
        for number in (signal.SIGINT, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)

    def run(*command, is_read=True):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        options = {"cwd": tmp_path, "env": environment, "start_new_session": True, "preexec_fn": hear_signals}
        process = subprocess.Popen(command, **pipes, **options)
        family.append(psutil.Process(process.pid))
        if not is_read:
            process.stdout.close()
            process.stderr.close()
        wait_until(lambda: len(list(tmp_path.glob("started_*"))) == 2)
        family.extend(family[0].children(recursive=True))
        return process, family

    yield run
    for process in filter(is_alive, family):
        process.kill()


@pytest.mark.parametrize(
    ("send", "number", "is_read"),
    [
        (os.killpg, signal.SIGINT, True),
        (os.kill, signal.SIGTERM, True),
        (os.killpg, signal.SIGHUP, False),
        (os.killpg, signal.SIGKILL, True),
    ],
)
def test_a_signal_to_the_launcher_saves_and_ends_every_process(start, tmp_path, send, number, is_read):
    launcher, family = start(LAUNCHERS / "single_node.sh", "job.py", "2", is_read=is_read)
    send(launcher.pid, number)
    assert launcher.wait(30) == (-number if number == signal.SIGKILL else 143)
    assert number == signal.SIGKILL or len(list(tmp_path.glob("saved_*"))) == 2
    wait_until(lambda: not any(map(is_alive, family)))
    assert len(list(tmp_path.glob("saved_*"))) == 2


def test_a_second_ctrl_c_does_not_wait_for_the_save(start, tmp_path):
    launcher, family = start(LAUNCHERS / "single_node.sh", "job.py", "2")
    (tmp_path / "disk_hangs").touch()
    began = time.monotonic()
    wait_until(lambda: launcher.send_signal(signal.SIGINT) or launcher.poll() is not None)
    assert (launcher.returncode, time.monotonic() - began > 2) == (143, True)
    wait_until(lambda: not any(map(is_alive, family)))


def test_a_stop_whose_save_fails_is_a_failure(start, tmp_path):
    launcher, _ = start(LAUNCHERS / "single_node.sh", "job.py", "2")
    (tmp_path / "disk_is_full").touch()
    launcher.terminate()
    assert (launcher.communicate(timeout=30)[1].splitlines()[-1], launcher.returncode) == (
        "job: error: the disk is full",
        1,
    )


def test_a_second_node_on_the_same_machine_has_no_scheduler_and_reports_the_others_stop(start, tmp_path):
    launcher, _ = start(
        LAUNCHERS / "multi_node.sh", "job.py", *["4", "2", "127.0.0.1", "9000", "1", "logs", "True", "60"]
    )
    (tmp_path / "another_node_stops").touch()
    assert (launcher.communicate(timeout=30)[1], launcher.returncode) == ("job: stopped on request.\n", 143)
    assert sorted(path.name for path in tmp_path.glob("s*")) == ["saved_2", "saved_3", "started_2", "started_3"]


@pytest.mark.parametrize("join", [True, False])
def test_workers_end_with_a_bare_msrun_that_was_to_wait_for_them(start, tmp_path, join):
    flags = f"--local_worker_num 2 --node_rank 0 --master_addr 127.0.0.1 --log_dir . --join {join}"
    msrun, family = start("msrun", *flags.split(), "job.py")
    others = [process for process in family if process.environ().get("MS_ROLE") == "MS_WORKER"]
    msrun.terminate()
    if join:
        wait_until(lambda: not any(map(is_alive, others)))
    else:
        time.sleep(0.6)
    assert len(list(tmp_path.glob("saved_*"))) == (2 if join else 0)
