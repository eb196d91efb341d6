"""`dragon train` and `run_dragon.py`: run the job that a YAML file describes."""

import argparse

from dragon_ms import run_job
from dragon_ms.cli.job import add_job_arguments, load_job


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_job_arguments(parser)


def run(args: argparse.Namespace) -> None:
    run_job(load_job(args))
