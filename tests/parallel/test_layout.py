"""Layouts by MindFormers' rules, and the refusal of those that cannot run."""

from ctypes.util import find_library

import pytest

from dragon_ms.errors import ConfigError
from dragon_ms.parallel.layout import Layout, Place
from dragon_ms.parallel.pipeline import Partition
from dragon_ms.parallel.placement import Placement
from tests.parallel.jobs import MESH, MODEL, ROOT, SCHEDULE, job, worker_variables


def test_chunks_alternate_between_stages_and_recompute_takes_the_first_layers_of_each():
    partition = Partition.cut(64, stages=2, interleave=2)
    assert partition.chunks_of(0) == [range(16), range(32, 48)]
    expected = {layer for start in (0, 16, 32, 48) for layer in range(start, start + 14)}
    assert partition.select("recompute", ((14, 14), (14, 14))) == expected


@pytest.mark.parametrize(
    ("counts", "layers"), [(True, set(range(8))), (False, set()), ((3, 1), {0, 1, 2, 4}), (((9, 0), (0, 1)), {0, 1, 6})]
)
def test_recompute_is_a_flag_a_count_for_each_stage_or_a_table(counts, layers):
    assert Partition.cut(8, 2, 2).select("recompute", counts) == layers


def test_offset_moves_layers_between_chunks():
    assert Partition.cut(10, 2, 2, ((1, 0), (0, 1))).stage_of_layer == [0, 0, 0, 1, 1, 0, 0, 1, 1, 1]


def test_the_bubble_shrinks_with_micro_batches_and_interleaving():
    assert Partition.cut(8, 2, 1).bubble(4) == 1 / 5
    assert Partition.cut(8, 2, 2).bubble(4) == 1 / 9


def test_ranks_count_through_model_context_data_and_stage():
    layout = Layout.from_config(job("data+neurons+context+pipeline"))
    assert [layout.place(rank) for rank in (1, 2, 4, 8)] == [(0, 0, 0, 1), (0, 0, 1, 0), (0, 1, 0, 0), (1, 0, 0, 0)]
    assert layout.peers_across_stages(11) == [3, 11]


def test_a_state_is_split_by_replica_and_neuron():
    layout = Layout.from_config(job("data+neurons"))
    at = Placement.of_axes((8, 2, 32, 16), "bhnd", layout, Place(0, 1, 0, 1))
    assert (at.offset, at.size, at.redundant) == ((4, 0, 16, 0), (4, 2, 16, 16), False)


def test_without_use_parallel_the_global_batch_is_kept():
    layout = Layout.from_config(job("data+pipeline", use_parallel=False))
    assert (layout.size, layout.micro_batches) == (1, 4)


@pytest.mark.parametrize(
    ("words", "keys", "workers", "message"),
    [
        ("data+neurons", {}, 8, r"(?s)needs 4 workers.*8 were started.*--parallel_config.data_parallel 4"),
        ("data", {}, 1, "--use_parallel False"),
        ("", {MESH + "model_parallel": 3}, 3, r"(?s)32 neurons do not divide.*data_parallel 3"),
        ("", {MESH + "model_parallel": 32}, 32, "split RoPE's pairs"),
        ("heads", {MESH + "model_parallel": 4}, 4, "n_head 2 does not divide"),
        ("neurons+vocabulary", {MODEL + "vocab_size": 33}, 2, "vocab_size 33 does not divide"),
        ("context", {MODEL + "seq_length": 15}, 2, "seq_length 15 does not divide"),
        ("pipeline", {MESH + "micro_batch_num": 1}, 2, r"(?s)cannot fill 2 stages.*micro_batch_num 2"),
        ("pipeline4", {}, 4, "n_layer 2 is too few"),
        ("pipeline", {MODEL + "n_layer": 3}, 2, r"try offset: \[1, 0\]"),
        ("pipeline", {MODEL + "offset": [0, 0, 0]}, 2, "offset has the wrong shape"),
        ("pipeline+offset", {}, 2, "leaves a chunk without layers"),
        ("pipeline", {"recompute_config.recompute": [[1, 1], [1, 1]]}, 2, r"wrong shape.*\[\[1, 1\]\]"),
        ("neurons", {"parallel.parallel_mode": 0}, 2, "set it to 1"),
        ("pipeline+carried", {}, 2, "tbptt_chunk_size works with data and model"),
        ("pipeline", {SCHEDULE + "pipeline_scheduler": "zero_bubble_v"}, 2, "use 1f1b or seqpipe"),
    ],
)
def test_a_layout_that_cannot_run_is_refused_with_one_that_can(words, keys, workers, message):
    with pytest.raises(ConfigError, match=message):
        Layout.from_config(job(words, **keys), workers)


@pytest.mark.skipif(find_library("ascendcl"), reason="this machine has CANN")
def test_a_worker_without_an_npu_points_to_the_rehearsal(dragon, monkeypatch):
    for name, value in worker_variables(rank=5, size=8).items():
        monkeypatch.setenv(name, value)
    status, _, error = dragon("train", "--config", ROOT / "configs/ascend/pretrain.yaml")
    assert status == 2
    assert "no Ascend NPU (libascendcl.so: cannot open" in error
    assert "dragon rehearse" in error
