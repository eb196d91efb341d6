"""Standard streams that are closed, full or not read."""

import os
import subprocess
import sys

import pytest

# A command that logs as a training job does, writes a file meanwhile, and is then stopped.
JOB = """
import os, sys
from dragon_ms.cli import inspect, main
from dragon_ms.train.stopping import Stopped
from dragon_ms.run_folder.streams import lossy

def run(args):
    with lossy("stdout"), open("file", "w") as file:
        print("step 1" * 50_000)
        print("warning", file=sys.stderr)
        file.write(str(file.fileno()))
    raise Stopped("stopped")

inspect.run = run
sys.exit(main.main(["inspect", "anything"]))
"""


@pytest.mark.parametrize("redirection", ["<&- >&- 2>&-", ">/dev/full 2>&1", "2>&1 | true"])
def test_a_job_keeps_its_status_and_its_files(tmp_path, redirection):
    command = ["bash", "-o", "pipefail", "-c", f'"$0" -c "$1" {redirection}', sys.executable, JOB]
    buffered = os.environ | {"PYTHONUNBUFFERED": ""}
    assert subprocess.run(command, cwd=tmp_path, env=buffered, check=False).returncode == 143
    assert int((tmp_path / "file").read_text()) > 2


def test_a_non_blocking_pipe_loses_nothing(tmp_path):
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    with subprocess.Popen([sys.executable, "-c", JOB], cwd=tmp_path, stdout=writer), open(reader) as pipe:
        os.close(writer)
        assert pipe.read() == "step 1" * 50_000 + "\n"


def test_a_result_that_cannot_be_written_is_an_error():
    command = [sys.executable, "-m", "dragon_ms", "inspect", "--json", "tests/checkpoint/format_1/export"]
    options = {"cwd": os.path.dirname(__file__) + "/../..", "env": os.environ | {"PYTHONUNBUFFERED": ""}}
    with open("/dev/full", "w") as full:
        result = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True, check=False, **options)
    assert (result.returncode, result.stderr.count("\n"), "No space left" in result.stderr) == (2, 1, True)
