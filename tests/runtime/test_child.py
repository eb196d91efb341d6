"""A child's failure keeps its cause."""

import os
import time
from functools import partial

import pytest

from dragon_ms.errors import DataError
from dragon_ms.runtime.child import ChildError, Task, run_child, run_children

MINDSPORE_ERROR = """
----------------------------------------------------
- Kernel launch failed:
----------------------------------------------------
a host pointer was given

----------------------------------------------------
- C++ Call Stack: (For framework developers)
----------------------------------------------------
kernel_actor.cc:1 Run
"""


def fail(error):
    print("last words")
    raise error


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        (
            partial(fail, RuntimeError(MINDSPORE_ERROR)),
            "raised RuntimeError: Kernel launch failed: a host pointer was given",
        ),
        (os.abort, "ended with signal 6 (Aborted)"),
    ],
)
def test_a_failure_has_its_cause_and_its_log(action, cause, tmp_path):
    with pytest.raises(ChildError) as caught:
        run_child(Task("a trial", action, tmp_path / "log"))
    assert caught.value.cause == cause
    assert "most recent call" in caught.value.log.read_text()


def test_a_child_that_hangs_is_ended(tmp_path):
    with pytest.raises(ChildError, match=r"a trial did not end within 0\.1 seconds"):
        run_child(Task("a trial", partial(time.sleep, 600), tmp_path / "log", time_limit=0.1))


def test_a_users_mistake_is_raised_again_and_ends_the_other_children(tmp_path):
    actions = partial(time.sleep, 600), partial(fail, DataError("no corpus"))
    with pytest.raises(DataError, match=r"^no corpus$"):
        run_children([Task("a rank", action, tmp_path / str(index)) for index, action in enumerate(actions)])
