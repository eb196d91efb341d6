"""`dragon virtual` itself."""

import sys

import pytest

from tests.virtual.machines import finish, start

ASK = "from dragon_ms import runtime; d = runtime.check_device('Ascend', 2); print(d, d.count, d.total_bytes)"


def test_the_command_sees_the_machine_that_was_asked_for(tmp_path):
    options = "--devices", 3, "--chip", "910b4", "--memory", "1.5 GiB"

    output = finish(start(sys.executable, "-c", ASK, cwd=tmp_path, options=options))

    assert output == f"Ascend910B4, CANN 9.0.0 (virtual NPU) 3 {3 * 2**29}\n"


def test_the_command_keeps_its_own_flags_and_exit_status(tmp_path):
    process = start("sh", "-c", 'echo "$@"; exit 7', "sh", "--devices", "--debug", "--", cwd=tmp_path)

    assert (process.communicate()[0], process.returncode) == ("--devices --debug --\n", 7)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "Name a command"),
        ("-- run_dragon.py", "needs its interpreter"),
        ("--chip 310P -- true", "The chips are Ascend910B1"),
        ("--devices 0 -- true", "1 to 64 devices"),
        ("--memory 32 -- true", "written like 32GB"),
        ("--memory 0GB -- true", "written like 32GB"),
    ],
)
def test_mistakes_are_named(dragon, words, message):
    outcome = dragon("virtual", *words.split())

    assert outcome.status == 2 and message in outcome.err
