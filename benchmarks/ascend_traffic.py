"""Global-memory bytes that one BDH layer moves and keeps on an NPU, fused against plain. Nothing here is timed.

    python benchmarks/ascend_traffic.py [FILE...]

Both are compiled by MindSpore's front end on a virtual NPU, forward and backward, at one rank's share of the job.
Each operator, and each Triton kernel, is counted as reading its inputs and writing its outputs once. The tiles that a
kernel passes between the cube and the vector cores are counted apart, by walking the Ascend compiler's output.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dragon_ms import runtime
from dragon_ms.config import Config, load_config
from dragon_ms.config.training.run import ContextSettings
from dragon_ms.ops.backends.ascend import toolchain
from dragon_ms.ops.backends.ascend.runner import KernelLaunch, KernelVariant, Placeholder, numpy_type
from dragon_ms.planning.compiled_graph import CompiledGraph, Operation, read_graph
from dragon_ms.planning.stage import dry_environment
from dragon_ms.train.step.kernel_choice import job_calls, micro_batch_shape
from dragon_ms.verify.ascend import hivm
from dragon_ms.virtual import Machine

FILES = [Path(__file__).parents[1] / "configs" / "ascend" / f"bdh_{size}.yaml" for size in ("25m", "800m")]
STATELESS = {"training": {"tbptt_persist_across_steps": False, "min_logical_block_size": None}}
VIEWS = ("Reshape", "ExpandDims", "Squeeze", "StopGradient", "Shape")
KERNEL = "PyCallback"  # `fused_bytes` counts its launches instead
BORDER = "Tanh"  # no layer has one, so it marks the end of the forward pass


class Bytes(NamedTuple):
    moved: int
    saved: int
    handed_over: int = 0


def layer_graph(config: Config, fused: bool, dumps: Path) -> CompiledGraph:
    import mindspore as ms
    from mindspore import Tensor, nn, ops

    from dragon_ms.model.bdh.model import BDH
    from dragon_ms.model.language_model import token_metadata
    from dragon_ms.ops.backends import Autotuning, new_backend

    class Layer(nn.Cell):
        def __init__(self, block: nn.Cell) -> None:
            super().__init__(auto_prefix=False)
            self.block = block

        def construct(self, u: Tensor, tokens: Tensor, resets: Tensor, lengths: Tensor, keys: Tensor) -> Tensor:
            output, _, density = self.block(u, None, token_metadata(tokens, tokens, resets, lengths, keys))
            return ops.tanh(output.sum() + density.sum())

    class Step(nn.Cell):
        def __init__(self, layer: Layer) -> None:
            super().__init__(auto_prefix=False)
            self.both = ms.value_and_grad(layer, 0, layer.trainable_params())

        def construct(self, *inputs: Tensor) -> Any:
            return self.both(*inputs)

    shape, whole = micro_batch_shape(config), config.training_model_settings
    share = whole.latent_total // shape.head_parts // shape.neuron_parts
    settings = whole.replace(n_layer=1, n_head=whole.n_head // shape.head_parts, latent_total=share, vocab_size=256)
    model = BDH(settings, backend=new_backend(fused, Autotuning(enabled=False)))
    u = Tensor(np.zeros((shape.rows, shape.length, settings.n_embd), np.float32))
    tokens, resets, keys = (Tensor(np.zeros((shape.rows, shape.length), np.int32)) for _ in range(3))
    Step(Layer(model.blocks[0])).compile(u, tokens, resets, Tensor(np.zeros(shape.rows, np.int32)), keys)
    (dump,) = dumps.rglob("*_validate_*.ir")
    graph = read_graph(dump.read_text(errors="replace"))
    dump.unlink()
    return graph


def operator_bytes(operation: Operation) -> int:
    if operation.name in VIEWS or operation.name.startswith(KERNEL):
        return 0
    inputs, outputs = (sum(tensor.bytes for tensor in side) for side in (operation.inputs, operation.outputs))
    return 2 * outputs if operation.name == "StridedSlice" else inputs + outputs


def graph_bytes(graph: CompiledGraph) -> Bytes:
    border = [operation.name for operation in graph.operations].index(BORDER)
    saved = sum(buffer.bytes for buffer in graph.buffers if buffer.first < border < buffer.last)
    return Bytes(sum(map(operator_bytes, graph.operations)), saved)


def handed_over(launch: KernelLaunch) -> int:
    """At these even sizes, all programs of a launch pass on the same."""
    from dragon_ms.verify.ascend.lowering import lower

    module = lower(KernelVariant.of(launch))
    if not module.workspace_bytes:
        return 0
    given = [arg for arg in launch.args if arg is not None]
    untouched = [np.zeros(a.shape, numpy_type(a.dtype)) if isinstance(a, Placeholder) else a for a in given]
    return launch.programs * hivm.run(module, launch.programs, untouched, only_count=[0]).workspace


def fused_bytes(config: Config, dumps: Path) -> Bytes:
    around = graph_bytes(layer_graph(config, True, dumps))
    launches = [launch for call in job_calls(config) for launch in call.launches()]
    tensors = sum(arg.nbytes for launch in launches for arg in set(launch.args) if isinstance(arg, Placeholder))
    return Bytes(around.moved + tensors, around.saved, sum(map(handed_over, launches)))


def measure(files: list[Path], dumps: Path) -> list[tuple[Bytes, Bytes]]:
    """Each job's plain and fused layer."""
    runtime.configure(ContextSettings(device_target="Ascend"))
    from mindspore import nn

    nn.Cell.init_parameters_data = lambda *_, **__: {}  # the weights get no memory
    jobs = [load_config(file, STATELESS) for file in files]
    return [(graph_bytes(layer_graph(job, False, dumps)), fused_bytes(job, dumps)) for job in jobs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="*", type=Path, default=FILES, metavar="FILE", help="jobs (default: 25M, 800M)")
    files = parser.parse_args().files
    if missing := toolchain.compiler_missing():
        parser.error(missing)
    if "MS_DEV_SAVE_GRAPHS_PATH" not in os.environ:  # starts again, as a dry run on a virtual NPU
        with tempfile.TemporaryDirectory() as folder:
            variables = Machine(devices=1).environment() | dry_environment(0, 1, Path(folder), backend=False)
            sys.exit(subprocess.run([sys.executable, *sys.argv], env=os.environ | variables).returncode)
    layers = measure(files, Path(os.environ["MS_DEV_SAVE_GRAPHS_PATH"]))
    print("| Job | Bytes of one layer | Plain, MiB | Fused, MiB | Plain / fused |\n|---|---|---|---|---|")
    for file, (plain, fused) in zip(files, layers, strict=True):
        rows = {
            "moved": (plain.moved, fused.moved),
            "moved, with the hand-overs": (plain.moved, fused.moved + fused.handed_over),
            "saved for the backward pass": (plain.saved, fused.saved),
        }
        for row, (before, after) in rows.items():
            print(f"| {file.stem} | {row} | {before / 2**20:,.0f} | {after / 2**20:,.0f} | {before / after:.1f} |")


if __name__ == "__main__":
    main()
