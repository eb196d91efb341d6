"""The arguments of every command that reads a YAML file: `--config`, MindFormers' flags, and overrides of any key."""

import argparse
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from dragon_ms.cli.megatron_flags import refuse_training_flags
from dragon_ms.errors import ConfigError

if TYPE_CHECKING:
    from dragon_ms.config import Config

KEY_OF_FLAG = {
    "run_mode": "run_mode",
    "output_dir": "output_dir",
    "register_path": "register_path",
    "seed": "seed",
    "device_target": "context.device_target",
    "device_id": "context.device_id",
    "mode": "context.mode",
    "use_parallel": "use_parallel",
    "load_checkpoint": "load_checkpoint",
    "resume_training": "resume_training",
    "auto_trans_ckpt": "auto_trans_ckpt",
    "only_save_strategy": "only_save_strategy",
    "epochs": "runner_config.epochs",
    "max_steps": "runner_config.max_steps",
    "batch_size": "runner_config.batch_size",
    "gradient_accumulation_steps": "runner_config.gradient_accumulation_steps",
    "sink_mode": "runner_config.sink_mode",
    "sink_size": "runner_config.sink_size",
    "do_eval": "do_eval",
    "profile": "profile",
    "predict_batch_size": "predict_batch_size",
    "predict_length": "generation.max_tokens",
}
_SWITCHES = (
    "use_parallel",
    "resume_training",
    "auto_trans_ckpt",
    "only_save_strategy",
    "sink_mode",
    "do_eval",
    "profile",
)


def add_job_arguments(parser: argparse.ArgumentParser, *, config_required: bool = True) -> None:
    """Adds `--config` and the overrides. `load_job` reads them."""
    parser.add_argument("--config", type=Path, required=config_required, metavar="FILE", help="the job's YAML file")
    group = parser.add_argument_group(
        "overrides",
        "Any key can be set as --a.b.c VALUE, and the value is read as YAML. "
        "A callback is named by its type: --callbacks.CheckpointMonitor.save_checkpoint_steps 50.",
    )
    group.add_argument("--options", nargs="+", action="extend", default=[], metavar="KEY=VALUE", help="sets each key")
    for flag, key in KEY_OF_FLAG.items():
        spellings = dict.fromkeys([f"--{flag}", f"--{flag.replace('_', '-')}"])
        if flag in _SWITCHES:
            group.add_argument(*spellings, nargs="?", const="True", metavar="BOOL", help=f"sets {key}")
        else:
            group.add_argument(*spellings, metavar="VALUE", help=f"sets {key}")
    group.add_argument("--predict_data", nargs="+", metavar="TEXT", help="sets input_data")
    parser.set_defaults(dotted_flags=[])


def job_overrides(args: argparse.Namespace) -> list[str]:
    """The command line's overrides as `key=value` texts, which another process can be given after `--options`."""
    refuse_training_flags(args.dotted_flags)
    overrides = [f"{key}={value}" for flag, key in KEY_OF_FLAG.items() if (value := getattr(args, flag)) is not None]
    if args.predict_data:
        overrides.append(f"input_data={json.dumps(args.predict_data, ensure_ascii=False)}")
    return [*overrides, *_pair_up(args.dotted_flags), *(option.removeprefix("--") for option in args.options)]


def load_job(args: argparse.Namespace) -> "Config":
    """The settings that the command line describes."""
    from dragon_ms.config import load_config

    return load_config(args.config, job_overrides(args))


def _pair_up(words: Sequence[str]) -> Iterator[str]:
    remaining = iter(words)
    for flag in remaining:
        if not flag.startswith("--"):
            raise ConfigError(f"{flag!r} follows no flag; write --a.b.c VALUE, and put a value with spaces in quotes")
        if "=" in flag:
            yield flag[2:]
            continue
        value = next(remaining, None)
        if value is None or value.startswith("--"):
            raise ConfigError(f"{flag} needs a value")
        yield f"{flag[2:]}={value}"
