"""`dragon rehearse`: run a job's layout with a shrunken model and no device, and compare it with one process."""

import argparse
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from dragon_ms.cli.job import add_job_arguments, load_job
from dragon_ms.errors import ConfigError

if TYPE_CHECKING:
    from dragon_ms.planning.rehearsal import Comparison


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_job_arguments(parser)
    parser.add_argument("--steps", type=int, default=10, metavar="N", help="steps to compare (default: 10)")
    parser.add_argument(
        "--strict", action="store_true", help="make CPU ranks' sends wait for their receives, as on NPUs"
    )
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep both runs and the workers' logs there")


def run(args: argparse.Namespace) -> int:
    config = load_job(args)
    if args.steps < 1:
        raise ConfigError(f"--steps must be 1 or more, but is {args.steps}.")
    if args.keep and args.keep.exists() and (args.keep.is_file() or any(args.keep.iterdir())):
        raise ConfigError(f"{args.keep} is not an empty folder. Give --keep a new one.")

    from dragon_ms.parallel.layout import Layout
    from dragon_ms.planning.job_plan import kept_on_failure
    from dragon_ms.planning.rehearsal import check_memory, rehearse, shrink

    small = shrink(config, args.steps)
    layout, model = Layout.from_config(small), small.model_settings
    check_memory(small)
    where = "virtual NPUs" if small.context.device_target == "Ascend" else "the CPU"
    print(f"Layout: {layout.describe()}, on {where}")
    print(
        f"Model:  {model.n_layer} layers of width {model.n_embd} in float32, on "
        f"{small.global_batch_size} x {model.seq_length} mock tokens a step",
        flush=True,
    )
    with ExitStack() as cleanup:
        folder = args.keep or Path(cleanup.enter_context(TemporaryDirectory(prefix="dragon_rehearsal_")))
        if not args.keep:
            cleanup.enter_context(kept_on_failure(folder, config.output_dir / "log" / "rehearsal"))
        comparison = rehearse(small, folder, args.strict, partial(print, flush=True))
    _show(comparison, layout.size)
    return 0 if comparison.agrees else 1


def _show(comparison: "Comparison", ranks: int) -> None:
    from dragon_ms.planning.rehearsal import TENSOR_TOLERANCE, TOLERANCE

    print(f"\n{'':26}{'this layout':>13}{'one process':>13}{'difference':>12}")
    for figure in comparison.figures:
        print(f"{figure.name:26}{figure.on_ranks:13.7f}{figure.alone:13.7f}{figure.difference:12.1e}")
    name, distance = max(comparison.tensors.items(), key=lambda item: item[1])
    print(f"Of the {len(comparison.tensors)} saved tensors, {name} differs most: by {distance:.1e} of its length.\n")
    layout = f"{ranks} ranks" if ranks > 1 else "a second run"
    if comparison.agrees:
        print(f"MATCH: one process and {layout} give the same losses and gradient norms, to {TOLERANCE:g}.")
    else:
        print(
            f"MISMATCH: one process and {layout} differ by more than {TOLERANCE:g} in a loss or a gradient norm, "
            f"or {TENSOR_TOLERANCE:g} in a tensor. Do not train with this layout."
        )
