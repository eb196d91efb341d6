"""The arguments that `dragon eval` and `dragon generate` share: the model, and the device to run it on."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dragon_ms.cli.signals import sigterm_interrupts


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="a run folder, a checkpoint or an export")
    parser.add_argument("--device_target", "--device-target", default="CPU", metavar="D", help="CPU, Ascend or GPU")
    parser.add_argument("--device_id", "--device-id", type=int, default=0, metavar="N", help="the device's number")


@contextmanager
def on_device(args: argparse.Namespace) -> Iterator[None]:
    """Chooses the device. MindSpore turns Ctrl-C into SIGTERM, so that is turned back into an interrupt."""
    from dragon_ms import runtime
    from dragon_ms.config.loader.errors import validate
    from dragon_ms.config.training.run import ContextSettings

    runtime.choose(validate(ContextSettings, {"device_target": args.device_target, "device_id": args.device_id}))
    with sigterm_interrupts():
        yield
