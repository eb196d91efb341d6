"""`dragon convert`: export, import, grow or reshard weights."""

import argparse
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from dragon_ms.cli.arguments import count
from dragon_ms.errors import DragonError

if TYPE_CHECKING:
    from dragon_ms.checkpoint import StoredModel

_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
_FORMAT_OF_SUFFIX = {".ckpt": "ckpt", ".pt": "pathway", ".pth": "pathway"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("src", type=Path, metavar="SRC", help="a run folder, a checkpoint, an export or Pathway's file")
    parser.add_argument("dst", type=Path, metavar="DST", help="the folder or file to make; it must not exist yet")
    parser.add_argument("--from", dest="origin", choices=["pathway"], help="SRC is a state_dict, .safetensors or .pt")
    add = parser.add_argument
    add("--n_layer", "--n-layer", type=int, metavar="L", help="depth of Pathway's model, where its file does not say")
    add("--seq_length", "--seq-length", type=count, metavar="N", help="its block size (default: the file's, or 256)")
    add("--grow", type=count, metavar="N", help="give a BDH N neurons in all, with the same logits")
    parser.add_argument(
        "--to",
        choices=["export", "checkpoint", "pathway", "ckpt"],
        help="export (the default): weights, settings and tokenizer; checkpoint: optimizer state too, merged onto one "
        "rank; pathway: its state_dict; ckpt: MindSpore's file",
    )
    parser.add_argument(
        "--dtype",
        type=lambda name: _DTYPES.get(name, name),
        choices=list(_DTYPES.values()),
        default="float32",
        help="precision of the stored weights (default: float32)",
    )
    parser.add_argument(
        "--unpacked", action="store_true", help="export a low-bit model's master weights, not its codes"
    )
    parser.add_argument(
        "--dst_strategy",
        type=Path,
        metavar="S",
        help="write a checkpoint for the ranks of this strategy file or folder",
    )
    parser.add_argument("--remove_redundancy", action="store_true", help="with --dst_strategy: write each slice once")


def run(args: argparse.Namespace) -> None:
    from dragon_ms.checkpoint import open_model

    suffix = args.dst.suffix.lower()
    target = args.to or ("checkpoint" if args.dst_strategy else _FORMAT_OF_SUFFIX.get(suffix, "export"))
    _check_options(args, target)
    if args.origin == "pathway":
        with tempfile.TemporaryDirectory() as tokenizer_dir:
            summary = _write(_import_pathway(args, Path(tokenizer_dir)), target, args)
    else:
        summary = _write(open_model(args.src), target, args)
    print(f"Wrote {args.dst}: {summary}")


def _check_options(args: argparse.Namespace, target: str) -> None:
    for key in ("n_layer", "seq_length"):
        if getattr(args, key) is not None and args.origin != "pathway":
            raise DragonError(f"--{key} goes with --from pathway; our own files state it.")
    if args.dst_strategy and target != "checkpoint":
        raise DragonError(f"--dst_strategy writes a sharded checkpoint, so it cannot go with --to {target}.")
    if args.grow and target == "checkpoint":
        raise DragonError("A grown model has no optimizer state. Write an export, and name it as load_checkpoint.")
    if args.remove_redundancy and not args.dst_strategy:
        raise DragonError("--remove_redundancy goes with --dst_strategy.")
    if args.unpacked and target != "export":
        raise DragonError(f"--unpacked goes with an export; --to {target} never packs.")
    if target == "checkpoint" and args.dtype != "float32":
        raise DragonError(f"A checkpoint keeps float32 so that training can go on. Write an export for {args.dtype}.")
    if target == "export" and args.dst.suffix.lower() == ".safetensors":
        raise DragonError(f"An export is a folder, but {args.dst} names a file. Drop the suffix, or add --to pathway.")


def _import_pathway(args: argparse.Namespace, tokenizer_dir: Path) -> "StoredModel":
    from dragon_ms.checkpoint.formats.pathway import read_pathway
    from dragon_ms.data import ByteTokenizer, PretokenizedTokenizer
    from dragon_ms.data.tokenizers.simple import BYTES

    model = read_pathway(args.src, args.n_layer, args.seq_length)
    size = model.settings.vocab_size or BYTES
    tokenizer = ByteTokenizer(add_special_tokens=False) if size == BYTES else PretokenizedTokenizer(size)
    tokenizer.save(tokenizer_dir)
    model.tokenizer_dir = tokenizer_dir
    return model


def _write(model: "StoredModel", target: str, args: argparse.Namespace) -> str:
    from dragon_ms.checkpoint import write_export
    from dragon_ms.checkpoint.formats.ckpt import write_ckpt
    from dragon_ms.checkpoint.formats.pathway import write_pathway
    from dragon_ms.checkpoint.grow import grow
    from dragon_ms.checkpoint.packed import packed_bits
    from dragon_ms.checkpoint.reshard import reshard
    from dragon_ms.model.weights import parameter_count
    from dragon_ms.parallel.strategy.files import read_strategy

    source = f"{parameter_count(model.settings):,} parameters from {model.path}"
    if args.origin == "pathway":
        source += f" ({model.settings.n_layer} layers, seq_length {model.settings.seq_length})"
    if args.grow:
        model = grow(model, args.grow, args.dst)
        source += f", grown to {args.grow:,} neurons and {parameter_count(model.settings):,} parameters"
    if target == "export":
        write_export(model, args.dst, args.dtype, pack=not args.unpacked)
        packed = "" if args.unpacked else ", ".join(packed_bits(model.settings))
        return f"{source}, as {args.dtype}{packed and f', with {packed} packed'}"
    if target != "checkpoint":
        {"pathway": write_pathway, "ckpt": write_ckpt}[target](model, args.dst, args.dtype)
        return f"{source}, as {args.dtype}"
    if not args.dst_strategy:
        reshard(model, args.dst)
        return f"{source}, on one rank"
    strategy = read_strategy(args.dst_strategy)
    strategy.check_complete(["embed", "lm_head"])
    reshard(model, args.dst, strategy.world_size, strategy.placement, args.remove_redundancy)
    return f"{source}, on {strategy.world_size} ranks"
