"""The CPU ranks' messages, and what happens when one of them hangs or dies."""

import os
import signal
from functools import partial

import numpy as np
import pytest

from dragon_ms.errors import ConfigError
from dragon_ms.parallel import World
from dragon_ms.parallel.cpu_cluster.processes import rank_tasks, run_together
from dragon_ms.parallel.cpu_cluster.sockets import ClusterError
from dragon_ms.parallel.cpu_cluster.transport import Transport
from dragon_ms.runtime.child import ChildError
from dragon_ms.runtime.launch import Launch

PATIENT, IMPATIENT = 120, 0.3


def connect(timeout=PATIENT, strict=False):
    """Ranks may take their time to join, whatever the time-out of their messages."""
    launch = Launch.from_environment()
    return launch.rank, Transport(launch.own_job, launch.rank, launch.size, timeout, strict, join_timeout=PATIENT)


def on_ranks(action, size, folder):
    return run_together(rank_tasks(action, size, folder))


def agree():
    rank, transport = connect()
    world = World(rank, 3, transport.all_gather)
    ends = None if rank == 1 else transport.gather_in(transport.create_group("ends", [0, 2]), np.array([rank]))
    return world.gather("x" * rank), world.sum([rank, 0.1]), ends is None or ends.tolist()


def test_ranks_gather_and_sum_in_rank_order(tmp_path):
    first, second, _ = on_ranks(agree, 3, tmp_path)
    assert first == (["", "x", "xx"], [3, 0.1 + 0.1 + 0.1], [[0], [2]])
    assert second[:2] == first[:2]


def both_send_first(strict):
    rank, transport = connect(IMPATIENT if strict else PATIENT, strict)
    transport.send(1 - rank, bytes([rank]))
    return transport.receive(1 - rank, 1)


def test_strict_mode_exposes_two_sends_that_wait_for_each_other(tmp_path):
    assert on_ranks(partial(both_send_first, False), 2, tmp_path) == [b"\1", b"\0"]
    with pytest.raises(ClusterError, match=r"Rank \d waited 0.3 s for rank \d \(Receive"):
        on_ranks(partial(both_send_first, True), 2, tmp_path)


def outlive_a_peer():
    rank, transport = connect()
    if rank == 1:
        transport.close()
        return None
    with pytest.raises(ClusterError) as caught:
        transport.all_gather(np.zeros(1))
    return str(caught.value)


def test_a_rank_that_ends_is_named_by_the_others_at_once(tmp_path):
    assert on_ranks(outlive_a_peer, 2, tmp_path)[0].startswith("Rank 1 has ended, so rank 0 cannot go on")


def disagree():
    rank, transport = connect()
    transport.all_gather(np.zeros(1 + rank))


def test_messages_of_the_wrong_size_are_an_error(tmp_path):
    with pytest.raises(ClusterError, match="disagree on the order"):
        on_ranks(disagree, 2, tmp_path)


def test_a_rank_that_never_comes_is_named(tmp_path):
    with pytest.raises(ClusterError, match="for rank 1 to join"):
        Transport(str(tmp_path), 0, 2, IMPATIENT, strict=False, join_timeout=IMPATIENT)


def fail_before_joining(how):
    if Launch.from_environment().rank == 0:
        connect()
    elif how == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    raise ConfigError("a mistake")


@pytest.mark.parametrize(("how", "message"), [("killed", "rank 1 ended with signal 9"), ("refusing", "a mistake")])
def test_the_first_failure_ends_the_ranks_that_wait_for_it(how, message, tmp_path):
    with pytest.raises((ChildError, ConfigError), match=message):
        on_ranks(partial(fail_before_joining, how), 2, tmp_path)
