"""What people paste from Megatron's command lines. It works, or gets our spelling."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from dragon_ms.errors import ConfigError, DragonError

if TYPE_CHECKING:
    from dragon_ms.data.tokenizers import Tokenizer

_PACING = ("--log-interval", "--partitions", "--chunk-size")
_REFUSED = {
    "--split-sentences": "prepares BERT's samples, and a language model reads whole documents; remove it",
    "--trust-remote-code": "would run a tokenizer's own code, which is never done; remove it, and the files are read",
    "--register_path": "would run a tokenizer's own code; name its files with --tokenizer PATH",
    "--auto_register": "would run a tokenizer's own code; name its files with --tokenizer PATH",
    "--add_bos_token": "is not supported: no token is put before a document; remove it",
    "--add_eos_token": "is spelt --append-eod here",
    "--eos_token": "takes the token's id here: --eod-id ID",
}
_MODEL, _DATA = "model.model_config", "train_dataset.data_loader.config"
KEY_OF_TRAINING_FLAG = {
    "--num-layers": f"{_MODEL}.n_layer",
    "--hidden-size": f"{_MODEL}.n_embd",
    "--num-attention-heads": f"{_MODEL}.n_head",
    "--seq-length": f"{_MODEL}.seq_length",
    "--vocab-size": f"{_MODEL}.vocab_size",
    "--bf16": f"{_MODEL}.compute_dtype bfloat16",
    "--fp16": f"{_MODEL}.compute_dtype float16",
    "--data-path": f"{_DATA}.data_path '[WEIGHT, PREFIX, ...]'",
    "--split": f"{_DATA}.split",
    "--data-cache-path": f"{_DATA}.path_to_cache",
    "--eod-mask-loss": f"{_DATA}.eod_mask_loss true",
    "--reset-position-ids": f"{_DATA}.reset_position_ids true",
    "--reset-attention-mask": f"{_DATA}.reset_attention_mask true",
    "--tokenizer-model": "tokenizer.vocab_path",
    "--vocab-file": "tokenizer.vocab_path",
    "--micro-batch-size": "runner_config.batch_size",
    "--global-batch-size": "training.target_effective_batch_size",
    "--train-iters": "runner_config.max_steps",
    "--lr": "lr_schedule.learning_rate",
    "--min-lr": "lr_schedule.lr_end",
    "--lr-warmup-iters": "lr_schedule.warmup_steps",
    "--lr-warmup-fraction": "lr_schedule.warmup_ratio",
    "--lr-decay-iters": "lr_schedule.decay_steps",
    "--weight-decay": "optimizer.weight_decay",
    "--adam-eps": "optimizer.eps",
    "--clip-grad": "runner_wrapper.max_grad_norm",
    "--tensor-model-parallel-size": "parallel_config.model_parallel",
    "--pipeline-model-parallel-size": "parallel_config.pipeline_stage",
    "--context-parallel-size": "parallel_config.context_parallel",
    "--sequence-parallel": "parallel_config.use_seq_parallel true",
    "--use-distributed-optimizer": "parallel.enable_parallel_optimizer true",
    "--save": "output_dir",
    "--load": "load_checkpoint",
    "--eval-interval": "eval_step_interval",
    "--save-interval": "callbacks.CheckpointMonitor.save_checkpoint_steps",
    "--log-interval": "callbacks.MFLossMonitor.per_print_times",
    "--tensorboard-dir": "tensorboard.tensorboard_dir",
}


def refuse_training_flags(words: Sequence[str]) -> None:
    """Names our key for each of `pretrain_gpt.py`'s flags."""
    flags = (word.partition("=")[0] for word in words)
    keys = {flag: key for flag in flags if (key := KEY_OF_TRAINING_FLAG.get(flag.replace("_", "-")))}
    if keys:
        lines = "".join(f"\n  {flag} is --{key}" for flag, key in keys.items())
        raise ConfigError(f"Megatron's flags have other names here:{lines}")


def add_megatron_arguments(parser: argparse.ArgumentParser) -> None:
    """Those of its `preprocess_data.py`, and of MindFormers' copy."""
    add = parser.add_argument_group("as in Megatron's preprocess_data.py").add_argument
    add("--tokenizer-type", metavar="NAME", help="the files decide, but for BertWordPieceCase and ...LowerCase")
    add("--vocab-file", "--vocab", type=Path, metavar="FILE", help="a vocab.json, a vocab.txt or any other vocabulary")
    add("--merge-file", "--merges-file", type=Path, metavar="FILE", help="the merges.txt of --vocab-file")
    add("--dataset-impl", choices=["mmap"], help=argparse.SUPPRESS)
    add("--keep-sequential-samples", "--keep-newlines", action="store_true", help=argparse.SUPPRESS)  # always so
    add(*_PACING, type=int, help=argparse.SUPPRESS)  # they change no document
    for flag in _REFUSED:
        add(flag, dest=flag, nargs="?", const="True", default="False", help=argparse.SUPPRESS)


def megatron_tokenizer(args: argparse.Namespace) -> "Tokenizer | None":
    """The tokenizer that these flags name, where `--tokenizer` does not."""
    from dragon_ms.data.tokenizers import SpecialIds, load_tokenizer, pretrained
    from dragon_ms.data.tokenizers.loading import reading

    kind, vocabulary, merges = args.tokenizer_type or "", args.vocab_file, args.merge_file
    for flag, reason in _REFUSED.items():
        if getattr(args, flag).lower() != "false":
            raise DragonError(f"{flag} {reason}")
    if kind == "NullTokenizer":
        raise DragonError("for NullTokenizer, write --tokenizer pretokenized --vocab-size N --eod-id ID, with ID < N")
    if vocabulary and args.tokenizer:
        raise DragonError("--vocab-file and --tokenizer each name a vocabulary; keep one of them")
    if not vocabulary:
        if merges or (kind and not args.tokenizer):
            raise DragonError(f"{kind or '--merge-file'} needs its vocabulary: add --tokenizer PATH, or --vocab-file")
        return None
    for file in filter(None, (vocabulary, merges)):
        if not file.exists():
            raise DragonError(f"There is no file {file}. Check the path.")
    with reading(vocabulary):
        if kind.startswith("BertWordPiece"):
            return pretrained.load_word_pieces(vocabulary, lower_case=kind.endswith("LowerCase"))
        return pretrained.load_merges(vocabulary, merges, SpecialIds()) if merges else load_tokenizer(vocabulary)
