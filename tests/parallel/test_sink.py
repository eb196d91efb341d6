"""Sink mode, as far as it goes without a device: the host's end of the queue, and the graph that reads the other."""

from functools import partial

import numpy as np
import pytest

from dragon_ms import runtime
from dragon_ms.parallel import World
from dragon_ms.parallel.cpu_cluster.processes import run_together
from dragon_ms.planning.compiled_graph import read_graph
from dragon_ms.planning.rehearsal import compare
from dragon_ms.planning.stage import dry_environment
from dragon_ms.runtime.child import Task
from tests.parallel.jobs import job, train
from tests.tiers import rare


def pass_through_the_queue():
    runtime.configure()
    from dragon_ms.train.step.sink import DeviceQueue

    queue = DeviceQueue([np.zeros(2, np.int32), np.zeros(1, np.float32)])
    for value in (1, 2, 3):
        queue.put([np.full(2, value, np.int32), np.full(1, value / 2, np.float32)])
    shapes = queue.dataset.output_shapes()
    epochs = queue.dataset.create_tuple_iterator(num_epochs=-1, output_numpy=True)
    rows = [[column.tolist() for column in row] for _ in range(3) for row in epochs]
    queue.close()
    return shapes, rows


def test_micro_batches_leave_the_queue_once_and_in_order(tmp_path):
    ((shapes, rows),) = run_together([Task("the queue", pass_through_the_queue, tmp_path / "log")])
    assert shapes == [[2], [1]]
    assert rows == [[[1, 1], [0.5]], [[2, 2], [1.0]], [[3, 3], [1.5]]]


def test_a_cpu_says_that_it_is_off_and_trains_as_without_it(trained, tmp_path):
    folder = train(job(output_dir=str(tmp_path / "run"), **{"runner_config.sink_mode": True}))
    comparison = compare(folder, trained(""))

    assert "sink_mode is off" in (folder / "log/rank_0/info.log").read_text()
    assert {figure.difference for figure in comparison.figures} | set(comparison.tensors.values()) == {0}


def compile_sunk(config, rank):
    """MindSpore's own wrapper and shapes, with only the transfer to the device left out."""
    runtime.configure()
    import mindspore as ms
    from mindspore.parallel._utils import _to_full_shapes
    from mindspore.train.dataset_helper import _DataWrapper, _get_types_and_shapes

    from dragon_ms.parallel.cpu_cluster.front_end import compile_only
    from dragon_ms.train.step.train_step import TrainStep

    def connect(graph, dataset):
        types, shapes = _get_types_and_shapes(dataset)
        return _DataWrapper(graph, types, _to_full_shapes(shapes, None), "queue").add_flags(sink_mode=True)

    ms.DatasetHelper, ms.connect_network_with_dataset = lambda dataset, **_: dataset, connect
    compile_only(rank, 8, {})
    step = TrainStep(config, config.model_settings, World(rank, 8, partitioned=True))
    step.sink()
    step.compile()


@pytest.mark.slow
@pytest.mark.parametrize(("words", "shape"), [("data+neurons+pipeline", (2, 32)), rare("data+neurons+context", (2, 8))])
def test_the_partitioned_graph_reads_a_ranks_own_slices_from_the_queue(words, shape, tmp_path):
    config = job(words, output_dir=str(tmp_path), **{"context.device_target": "Ascend"})
    run_together(
        [
            Task(
                "rank 5",
                partial(compile_sunk, config, 5),
                tmp_path / "log",
                dry_environment(5, 8, tmp_path, backend=False),
            )
        ]
    )
    (dump,) = tmp_path.rglob("*_validate_*.ir")
    (reading,) = [step for step in read_graph(dump.read_text()).operations if step.name == "GetNext"]
    assert [tensor.shape for tensor in reading.outputs] == [shape] * 6
