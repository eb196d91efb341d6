"""What a checkpoint records of its run, and which of that a resumed job may change."""

import logging
from collections.abc import Mapping
from typing import Any

from dragon_ms.checkpoint import Checkpoint
from dragon_ms.checkpoint.stored_model import model_of
from dragon_ms.config import Architecture, Config
from dragon_ms.config.loader.section import differences
from dragon_ms.config.training.optimization import RunnerWrapper
from dragon_ms.config.training.transfer import InitTransfer
from dragon_ms.data import TrainingData
from dragon_ms.errors import CheckpointError, ConfigError
from dragon_ms.inference.evaluation import VALIDATION_KEY
from dragon_ms.inference.loading import tokenizer_of
from dragon_ms.train.optim.rates import follows_run_length

logger = logging.getLogger(__name__)

_ANEW = "start a new run from these weights: set load_checkpoint and another output_dir, without resume_training"
_FREE_SECTIONS = ("optimizer", "lr_schedule", "runner_wrapper")
_OF_THE_LAUNCH = ("launch_mode", "init_transfer", "startup_autotune")


def run_identity(config: Config, data: TrainingData, total_steps: int, transfer: InitTransfer) -> dict[str, Any]:
    optimizer = config.optimizer
    by_muon = ", ".join(optimizer.muon.target_modules or ["its usual matrices"]) if optimizer.type == "Muon" else None
    return {
        "model": stored_settings(config).to_mapping(),
        "data": data.identity,
        VALIDATION_KEY: data.valid.fingerprint if data.valid else None,
        "fixed": {"seed": config.seed, "the global batch size": config.global_batch_size, "what Muon updates": by_muon},
        "total_steps": total_steps,
        "init_transfer": transfer.to_mapping(),
        "training": {key: value for key, value in config.training.to_mapping().items() if key not in _OF_THE_LAUNCH},
        **{section: getattr(config, section).to_mapping() for section in _FREE_SECTIONS},
    }


def stored_settings(config: Config) -> Architecture:
    """An overridden executor is for training only. An overridden memory has its own weights, so it stays."""
    swaps_memory = "sequence_kernel.memory_system" in config.training_model_settings.differences(config.model_settings)
    return config.training_model_settings if swaps_memory else config.model_settings


def check_model(checkpoint: Checkpoint, settings: Architecture) -> None:
    """`settings` need not have been completed from the tokenizer yet."""
    saved = model_of(checkpoint)
    settings = settings.replace(vocab_size=settings.vocab_size or saved.settings.vocab_size)
    settings = settings.with_token_ids(lambda text: tokenizer_of(saved).encode(text).tolist())
    _refuse_changes(checkpoint, "model's settings", saved.settings.differences(settings))


def check_resume(checkpoint: Checkpoint, config: Config, data: TrainingData, total_steps: int, ranks: int) -> None:
    """Refuses what would make the resumed run another run, and names what it may change."""
    transfer = config.training.init_transfer
    saved, now = checkpoint.meta, run_identity(config, data, total_steps, transfer)
    if missing := [key for key in (*now, "counters", "skipped") if key not in saved and key != VALIDATION_KEY]:
        raise CheckpointError(f"{checkpoint.path} lacks the trainer's {missing[0]}, so it cannot be resumed; {_ANEW}.")
    _refuse_changes(checkpoint, "run's settings", differences(saved["fixed"], now["fixed"]))
    if transfer.enabled:
        changes = differences(saved["init_transfer"], now["init_transfer"])
        changes.pop("interface_checkpoint_path", None)  # it is not read again, so it may have moved
        _refuse_changes(checkpoint, "keys of training.init_transfer", changes)
    data.check_resume(saved["data"])
    check_model(checkpoint, stored_settings(config))
    if checkpoint.world_size != ranks and not config.auto_trans_ckpt:
        raise CheckpointError(
            f"{checkpoint.path} was saved by {checkpoint.world_size} ranks, and this job has {ranks}. "
            "Add --auto_trans_ckpt True to resume under the new layout."
        )
    saved = {**saved, "runner_wrapper": RunnerWrapper().to_mapping() | saved["runner_wrapper"]}  # it may lack keys
    for section in (*_FREE_SECTIONS, "training"):
        for key, (before, after) in differences(saved[section], now[section]).items():
            logger.warning("%s.%s was %s, and is %s from here on", section, key, before, after)
    if now[VALIDATION_KEY] and saved.get(VALIDATION_KEY) not in (None, now[VALIDATION_KEY]):
        logger.warning("The validation data has changed, so its losses from here on do not compare with earlier ones")
    lengths = saved["total_steps"], total_steps
    if checkpoint.step < total_steps and follows_run_length(config, *lengths, checkpoint.step):
        logger.warning(
            "The run's length was %d steps and is now %d, which moves its schedules. "
            "Set lr_schedule.total_steps to hold the learning rate's.",
            *lengths,
        )


def _refuse_changes(checkpoint: Checkpoint, what: str, changed: Mapping[str, tuple[Any, Any]]) -> None:
    if changed:
        changes = "; ".join(f"{key} was {before}, and is {after}" for key, (before, after) in changed.items())
        raise ConfigError(
            f"The {what} have changed since {checkpoint.path} was saved: {changes}.\nRestore them, or {_ANEW}."
        )
