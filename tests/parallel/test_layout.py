"""Layouts by MindFormers' rules, and the refusal of those that cannot run."""

from ctypes.util import find_library

import pytest

from dragon_ms.config import load_config
from dragon_ms.errors import ConfigError
from dragon_ms.parallel.layout import Layout, Place, check_optimizer_split
from dragon_ms.parallel.partition import Partition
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


def followed(file, error, *overrides):
    """The job that each suggested line of flags gives."""
    lines = [line.split() for line in str(error.value).splitlines() if line.startswith("  --")]
    assert lines
    pairs = ([f"{key[2:]}={value}" for key, value in zip(words[::2], words[1::2], strict=True)] for words in lines)
    return [load_config(file, [*overrides, *flags]) for flags in pairs]


@pytest.mark.parametrize("workers", [2, 4, 16, 64])
@pytest.mark.parametrize("name", ["pretrain", "bdh_25m"])
def test_a_suggested_layout_runs_and_keeps_the_global_batch(name, workers):
    config = load_config(file := ROOT / f"configs/ascend/{name}.yaml")
    with pytest.raises(ConfigError) as error:
        Layout.from_config(config, workers)
    for changed in followed(file, error):
        assert Layout.from_config(changed, workers).size == workers
        assert changed.global_batch_size == config.global_batch_size


def test_a_suggestion_says_so_where_it_must_change_the_batch():
    with pytest.raises(ConfigError, match=r"keeps the global batch of 16 rows\. With 14 rows") as error:
        Layout.from_config(load_config(file := ROOT / "configs/ascend/bdh_25m.yaml", [MODEL + "n_layer=2"]), 7)
    assert [config.global_batch_size for config in followed(file, error)] == [14]


def test_no_layout_is_suggested_that_a_variant_rules_out():
    fast = {MODEL + "rollout_fast_steps": 2, MODEL + "n_layer": 4}
    with pytest.raises(ConfigError, match="nearest layouts") as error:
        Layout.from_config(job("data", **fast), 16)
    assert "--parallel_config.pipeline_stage" not in str(error.value)


@pytest.mark.parametrize(("replicas", "asked", "sharers"), [(4, -1, -1), (8, -1, 4), (6, -1, 2), (8, 8, 4), (8, 3, 2)])
def test_optimizer_state_is_shared_by_as_many_replicas_as_divide_the_heads(replicas, asked, sharers):
    keys = {MODEL + "n_head": 4, "parallel.parallel_optimizer_config.optimizer_weight_shard_size": asked}
    config = job("optimizer", **keys).replace(parallel_config={"data_parallel": replicas})
    check_optimizer_split(config)
    assert Layout.from_config(config).optimizer_sharers == sharers


@pytest.mark.parametrize(
    "mesh", [{"data_parallel": 3}, {"data_parallel": 2, "model_parallel": 2, "model_parallel_axis": "heads"}]
)
def test_optimizer_parallelism_that_would_split_nothing_is_refused(mesh):
    with pytest.raises(ConfigError, match="would leave the largest weights whole"):
        check_optimizer_split(job("optimizer").replace(parallel_config=mesh))
