"""The device through CANN's C interface: what it computes, and that it can fail."""

import ctypes
import json
import os
from ctypes import byref, c_int64, c_size_t, c_void_p
from functools import partial

import ml_dtypes
import numpy as np
import psutil
import pytest

from dragon_ms.runtime.child import Task, run_child, run_children
from dragon_ms.virtual import Machine
from tests.virtual.machines import on_npu

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
ACL_TYPES = {np.dtype("float32"): 0, np.dtype("float16"): 1, np.dtype("int32"): 3, BFLOAT16: 27}
HCCL_TYPES = {np.dtype("int32"): 2, np.dtype("float32"): 4, BFLOAT16: 11}
MIB, ND, SUM = 2**20, 2, 0


class Refused(Exception):
    pass


class Cann:
    """A failed call raises what aclGetRecentErrMsg says."""

    def __init__(self, device=0):
        self.library = ctypes.CDLL("libascendcl.so")
        self.library.aclGetRecentErrMsg.restype, self.library.aclCreateTensor.restype = ctypes.c_char_p, c_void_p
        self.aclrtSetDevice(device)

    def __getattr__(self, name):
        def call(*arguments):
            if getattr(self.library, name)(*arguments):
                raise Refused(self.library.aclGetRecentErrMsg().decode())

        return call

    def allocate(self, size):
        address = c_void_p()
        self.aclrtMalloc(byref(address), c_size_t(size), 0)
        return address

    def put(self, array):
        address, size = self.allocate(array.nbytes), c_size_t(array.nbytes)
        self.aclrtMemcpy(address, size, c_void_p(array.ctypes.data), size, 1)
        return address

    def get(self, address, like):
        array, size = np.zeros_like(like), c_size_t(like.nbytes)
        self.aclrtSynchronizeStream(None)
        self.aclrtMemcpy(c_void_p(array.ctypes.data), size, address, size, 2)
        return array

    def tensor(self, like, address=None):
        rank = c_size_t(like.ndim)
        shape, strides = (
            (c_int64 * like.ndim)(*each) for each in (like.shape, np.array(like.strides) // like.itemsize)
        )
        kind, address = ACL_TYPES[like.dtype], address or self.put(like)
        return c_void_p(self.library.aclCreateTensor(shape, rank, kind, strides, c_int64(0), ND, shape, rank, address))

    def launch(self, name, *arguments):
        workspace, executor = c_size_t(), c_void_p()
        getattr(self, f"{name}GetWorkspaceSize")(*arguments, byref(workspace), byref(executor))
        getattr(self, name)(None, workspace, executor, None)

    def compute(self, name, inputs, like, *more):
        address = self.allocate(like.nbytes)
        self.launch(name, *inputs, self.tensor(like, address), *more)
        return self.get(address, like)


def outcome_of(function, *arguments):
    try:
        return function(*arguments)
    except Refused as refusal:
        return str(refusal)


@pytest.fixture
def npu(tmp_path):
    """A function's result on a new machine, or the device's refusal."""
    return lambda function, *arguments, **machine: on_npu(
        outcome_of, function, *arguments, log=tmp_path / "log", **machine
    )


def multiply(left, right):
    cann = Cann()
    return cann.compute(
        "aclnnMm", map(cann.tensor, (left, right)), np.empty((len(left), right.shape[1]), left.dtype), 0
    )


@pytest.mark.parametrize("dtype", [BFLOAT16, np.float16])
def test_narrow_products_sum_in_float32_and_round_once(npu, dtype):
    left, right = np.ones((2, 4099), dtype), np.ones((4099, 3), dtype)

    np.testing.assert_array_equal(npu(multiply, left, right), np.full((2, 3), 4099.0).astype(dtype), strict=True)


@pytest.mark.parametrize(
    ("left", "right", "message"),
    [
        (np.ones((2, 2), np.int32), np.ones((2, 2), np.int32), "takes bfloat16, float16, float32, and not int32"),
        (np.ones((2, 2, 2), np.float32), np.ones((2, 2), np.float32), "takes 2 to 2 axes, and not 3"),
        (np.ones((2, 2), BFLOAT16), np.ones((2, 2), np.float32), "operands have one type"),
    ],
)
def test_types_and_ranks_that_the_chip_lacks_are_refused(npu, left, right, message):
    assert message in npu(multiply, left, right)


def launch_unwritten_operator():
    Cann().launch("aclnnConvolution")


def test_an_operator_that_is_not_written_is_an_error(npu):
    assert "aclnnConvolution is not written" in npu(launch_unwritten_operator)


def negate(source):
    cann, like = Cann(), np.ones(6, np.float32)
    half_written = cann.allocate(like.nbytes)
    cann.aclrtMemset(half_written, c_size_t(like.nbytes), 0, c_size_t(like.nbytes // 2))
    address = {"host": c_void_p(like.ctypes.data), "half written": half_written, "short": cann.allocate(4)}[source]
    return cann.compute("aclnnNeg", [cann.tensor(like, address)], like)


def test_a_read_of_unwritten_memory_gives_nan(npu):
    np.testing.assert_array_equal(npu(negate, "half written"), [0, 0, 0, np.nan, np.nan, np.nan])


@pytest.mark.parametrize(("source", "message"), [("host", "is a host pointer"), ("short", "not all in allocated")])
def test_a_launch_takes_only_device_memory(npu, source, message):
    refusal = npu(negate, source)

    assert "aclnnNeg(float32[6])" in refusal and message in refusal


def fill_up():
    cann, free, total = Cann(), c_size_t(), c_size_t()
    first = cann.allocate(48 * MIB)
    refusal = outcome_of(cann.allocate, 17 * MIB)
    cann.aclrtFree(first)
    cann.allocate(60 * MIB)
    cann.aclrtGetMemInfo(1, byref(free), byref(total))
    return refusal, free.value, total.value


def test_memory_runs_out_and_can_be_freed(npu):
    refusal, *memory = npu(fill_up, memory=64 * MIB)

    assert "out of memory" in refusal and memory == [4 * MIB, 64 * MIB]


def hold_all_and_be_killed():
    Cann().allocate(64 * MIB)
    for device in psutil.Process().children():
        device.kill()
        device.wait()


def test_a_killed_process_gives_its_memory_back(tmp_path):
    environment = Machine(memory=64 * MIB).environment()
    run_child(Task("the first", hold_all_and_be_killed, tmp_path / "log", environment))

    assert run_child(Task("the second", fill_up, tmp_path / "log", environment))[1] == 4 * MIB


def test_there_are_only_so_many_devices(npu):
    assert "no device 2: the machine has 2" in npu(Cann, 2, devices=2)


def test_a_trace_lists_launches_copies_and_waits(npu, tmp_path):
    npu(multiply, np.ones((2, 5), np.float32), np.ones((5, 3), np.float32), trace=tmp_path / "trace")

    (file,) = (tmp_path / "trace").iterdir()
    calls = [json.loads(line) for line in file.read_text().splitlines()]
    assert [(call["kind"], call.get("bytes")) for call in calls] == [
        *[("copy", 40), ("copy", 60), ("aclnn", None), ("wait", None), ("copy", 24)]
    ]
    assert (calls[2]["inputs"], calls[2]["outputs"]) == (["float32[2, 5]", "float32[5, 3]"], ["float32[2, 3]"])


def collectives(root, rank, calls):
    """Each call is a kind and this rank's array. The results are the arrays that it receives."""
    cann, group, results = Cann(rank), c_void_p(), []
    cann.HcclCommInitRootInfo(2, root, rank, byref(group))
    for kind, array in calls:
        like = {"AllGather": np.tile(array, 2), "ReduceScatter": array[: len(array) // 2]}.get(kind, array)
        source, target = cann.put(array), cann.allocate(like.nbytes)
        size = c_size_t(min(len(array), len(like))), HCCL_TYPES[array.dtype]
        arguments = {
            "AllGather": (source, target, *size),
            "Send": (source, *size, 1 - rank),
            "Recv": (target, *size, 1 - rank),
        }.get(kind, (source, target, *size, SUM))
        getattr(cann, f"Hccl{kind}")(*arguments, group, None)
        results.append(cann.get(source if kind == "Send" else target, like).tolist())
    return results


def on_two_ranks(folder, *calls, **variables):
    root, environment = os.fsencode(folder), Machine(devices=2).environment() | variables
    actions = [partial(outcome_of, collectives, root, rank, own) for rank, own in enumerate(calls)]
    return run_children([Task("a rank", each, folder / f"{id(each)}.log", environment) for each in actions])


def test_collectives_compute(tmp_path):
    first, second = np.array([1, 2], np.float32), np.array([10, 20], np.float32)
    shared = "AllReduce", "AllGather", "ReduceScatter"

    results = on_two_ranks(
        tmp_path, [(kind, first) for kind in (*shared, "Send")], [(kind, second) for kind in (*shared, "Recv")]
    )

    assert results == [[[11, 22], [1, 2, 10, 20], [own], [1, 2]] for own in (11, 22)]


FOUR = np.ones(4, np.float32)


@pytest.mark.parametrize(
    ("ours", "theirs", "words"),
    [
        (("AllReduce", FOUR), ("AllGather", FOUR), "AllGather of float32[4]"),
        (("AllReduce", FOUR), ("AllReduce", FOUR.astype(np.int32)), "AllReduce of int32[4]"),
        (("AllGather", FOUR), ("AllGather", FOUR[:3]), "AllGather of float32[3]"),
        (("Send", FOUR), ("Recv", np.ones(8, BFLOAT16)), "bfloat16[8]"),
    ],
)
def test_ranks_that_disagree_on_a_collective_both_fail(tmp_path, ours, theirs, words):
    for refusal in on_two_ranks(tmp_path, [ours], [theirs]):
        assert "the ranks disagree" in refusal and words in refusal


def test_two_sends_wait_for_each_other_until_hccls_time_out(tmp_path):
    refusals = on_two_ranks(tmp_path, [("Send", FOUR)], [("Send", FOUR)], HCCL_EXEC_TIMEOUT="1")

    assert all(refusal.startswith("Virtual NPU: Send") for refusal in refusals)
    assert any("waited 1 s" in refusal and "HCCL_EXEC_TIMEOUT" in refusal for refusal in refusals)


def test_a_time_out_that_hccl_refuses_is_refused(tmp_path):
    (refusal,) = on_two_ranks(tmp_path, [], HCCL_CONNECT_TIMEOUT="10")

    assert "HCCL_CONNECT_TIMEOUT must be a whole number from 120 to 7200" in refusal
