"""`dragon plan`: compile a job without devices, and print what each rank needs. It exits 1 if that is too much."""

import argparse
import json

from dragon_ms.cli.job import add_job_arguments, load_job


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_job_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print the plan as JSON")
    parser.add_argument("--kernels", action="store_true", help="plan an Ascend job with its Triton kernels")
    parser.add_argument(
        "--backend", action="store_true", help="go on through the Ascend backend's passes and kernel choice"
    )


def run(args: argparse.Namespace) -> int:
    config = load_job(args)

    from dragon_ms.planning.job_plan import make_plan
    from dragon_ms.planning.report import as_json, describe

    plan = make_plan(config, args.kernels, args.backend)
    print(json.dumps(as_json(plan), indent=2) if args.json else "\n".join(describe(plan)))
    return 0 if plan.fits else 1
