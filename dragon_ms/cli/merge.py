"""`dragon merge`: join models that were fine-tuned from one parent along the neuron axis."""

import argparse
from pathlib import Path

from dragon_ms.errors import DragonError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", type=Path, nargs="+", metavar="MODEL", help="run folders, checkpoints or exports")
    parser.add_argument("dst", type=Path, metavar="DST", help="the export to make; it must not exist yet")
    parser.add_argument(
        "--allow_unrelated",
        action="store_true",
        help="merge models whose common parent is not on record, such as two imports from Pathway",
    )


def run(args: argparse.Namespace) -> None:
    from dragon_ms.checkpoint import open_model, write_export
    from dragon_ms.checkpoint.merge import bdh_settings, merge_models
    from dragon_ms.model.weights import parameter_count

    if len(args.models) < 2:
        raise DragonError("A merge takes two models or more, and then the folder to make: dragon merge A B DST")
    models = [open_model(path) for path in args.models]
    merged = merge_models(models, args.dst, allow_unrelated=args.allow_unrelated)
    write_export(merged, args.dst)
    neurons = " + ".join(f"{bdh_settings(model).latent_total:,}" for model in models)
    print(f"Wrote {args.dst}: {neurons} neurons, {parameter_count(merged.settings):,} parameters")
