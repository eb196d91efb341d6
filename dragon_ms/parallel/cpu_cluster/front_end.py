"""Has MindSpore's partitioner, which refuses a CPU, run as it would for Ascend."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import mindspore as ms
from mindspore._c_expression import DeviceManagerConf, MSContext
from mindspore.communication import _comm_helper, management
from mindspore.graph.api import _cell_graph_executor

from dragon_ms.parallel.cpu_cluster import build


def _label_device(name: str) -> None:
    DeviceManagerConf.get_instance().set_device(name, 0, True)


_back_to_cpu = ctypes.CFUNCTYPE(None)(lambda: _label_device("CPU"))


class _Relabelling:
    """MindSpore's graph executor, with the device labelled Ascend until a compile reaches the backend."""

    def __init__(self, executor: Any) -> None:
        self._executor = executor

    def __getattr__(self, name: str) -> Any:
        return getattr(self._executor, name)

    def __call__(self, *arguments: Any) -> Any:
        return self._executor(*arguments)

    def compile(self, *arguments: Any, **keywords: Any) -> Any:
        if ms.get_auto_parallel_context("parallel_mode") == "semi_auto_parallel":
            _label_device("Ascend")
        try:
            return self._executor.compile(*arguments, **keywords)
        finally:
            _label_device("CPU")


def _patch_front_end(find_group: Callable[[str], tuple[int, int]]) -> None:
    management._get_rank_helper = lambda group: find_group(group)[0]
    management._get_size_helper = lambda group: find_group(group)[1]
    _cell_graph_executor._graph_executor = _Relabelling(_cell_graph_executor._graph_executor)


def _add_one(value: ms.Tensor) -> ms.Tensor:
    return value + 1


def run_on_cpu_ranks(find_group: Callable[[str], tuple[int, int]]) -> None:
    """Makes partitioned graphs executable. The hooks and the transport must be loaded already."""
    ms.jit(_add_one)(ms.Tensor([1.0])).asnumpy()  # loads the stock kernels, which ours then replace
    kernels = ctypes.CDLL(str(build.kernels_library()))
    kernels.cluster_install_kernels()
    ctypes.CDLL(str(build.hooks_library())).cluster_set_hooks(_back_to_cpu, kernels.cluster_inline_cells)
    _patch_front_end(find_group)


def compile_only(rank: int, size: int, own_groups: Mapping[str, Sequence[int]]) -> None:
    """Lets this process compile one rank's graph. It must have MS_SIMULATION_LEVEL=0."""

    def find_group(name: str) -> tuple[int, int]:
        if name in own_groups:
            return own_groups[name].index(rank), len(own_groups[name])
        # The partitioner names a group "<size>-<hash>".
        return (rank, size) if "world" in name else (0, int(name.split("-")[0]))

    build.check_version()
    if MSContext.get_instance().is_ascend_plugin_loaded():  # the hooks keep it out, so they could not be built
        build.hooks_library()
    _comm_helper._HCCL_TEST_AVAILABLE = True  # the parallel context then takes the number of devices on trust
    _patch_front_end(find_group)
