"""The rules that tie the `training` section to the rest of a file."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from dragon_ms.config.section import BadKey

if TYPE_CHECKING:
    from dragon_ms.config.root import Config

_PATH_KEYS = {
    "resume_run_dir": ("output_dir", ("resume_exact_run",)),
    "init_checkpoint_path": ("load_checkpoint", ("init_from_checkpoint", "resume_latest_checkpoint_if_present")),
}
"""burn_dragon's keys under `training`: the top-level key that each stands for, and the launch modes that take it."""


def lift_paths(given: Any) -> Any:
    """Moves burn_dragon's two paths to the top level, so that each has one owner."""
    if not (isinstance(given, dict) and isinstance(given.get("training"), dict)):
        return given
    training, lifted = dict(given["training"]), {}
    for key, (owner, modes) in _PATH_KEYS.items():
        if (path := training.pop(key, None)) is None:
            continue
        if not training.get("launch_mode") and (key == "resume_run_dir" or given.get("resume_training") is True):
            training["launch_mode"] = modes[-1]
        if key == "init_checkpoint_path" and given.get(owner) not in (None, "", path):
            raise BadKey(f"training.{key}", f"is {path}, but {owner} is {given[owner]}; keep one of them")
        if (training.get("launch_mode") or modes[0]) not in modes:
            raise BadKey(f"training.{key}", f"needs launch_mode {' or '.join(modes)}, not {training['launch_mode']}")
        lifted[owner] = path
    return {**given, **lifted, "training": training}


def unused_training_keys(config: "Config") -> Iterator[str]:
    if "lr_schedule" in config.model_fields_set:
        yield "optimizer.schedule_mode"
    if config.training.target_effective_batch_size:
        yield "runner_config.gradient_accumulation_steps"


def check_training(config: "Config") -> None:
    for key, problem in _problems(config):
        raise BadKey(key, problem)


def _problems(config: "Config") -> Iterator[tuple[str, str]]:
    training, mesh = config.training, config.parallel_config
    sliced = config.use_parallel and mesh.model_parallel * mesh.context_parallel * mesh.pipeline_stage > 1
    if config.optimizer.grad_clip_value and config.runner_wrapper.use_clip_grad:
        yield "optimizer.grad_clip_value", "is set, and so is runner_wrapper.use_clip_grad; clip in one way only"
    if training.target_effective_batch_size and mesh.pipeline_stage > 1:
        yield "training.target_effective_batch_size", "sets accumulation, which a pipeline lacks; set micro_batch_num"
    if training.init_transfer.enabled:
        if config.launch_mode == "resume_exact_run":
            yield "training.init_transfer", "is set, but resume_exact_run takes it from the checkpoint; remove it"
        if not config.load_checkpoint:
            yield "training.init_transfer", "needs the weights to start from; set load_checkpoint"
    if training.startup_autotune.enabled:
        search, most = training.startup_autotune, config.runner_config.batch_size
        if not search.max_batch_size and search.min_batch_size > most:
            yield "training.startup_autotune.min_batch_size", f"is above batch_size ({most}); set max_batch_size"
        if sliced:
            yield "training.startup_autotune", "probes whole replicas; `dragon plan` estimates a split model's memory"
    if training.continual_backprop.enabled:
        yield from (("training.continual_backprop", problem) for problem in _replacement_problems(config, sliced))
    if training.gdpo.enabled:
        yield from _gdpo_problems(config, sliced)


def _replacement_problems(config: "Config", sliced: bool) -> Iterator[str]:
    for variant in config.model_settings.variants:
        if variant in ("y_neuron_recurrence", "rollout_fast_steps_per_slow_step", "quant"):
            yield f"cannot measure the neurons' activity under {variant}"
    if config.optimizer.type == "Muon":
        yield "clears Adam's moments, so it cannot be used with Muon"
    if sliced or (config.use_parallel and config.parallel_config.data_parallel > 1):
        yield "works in one process only; pass --use_parallel False"


def _gdpo_problems(config: "Config", sliced: bool) -> Iterator[tuple[str, str]]:
    gdpo, rows, length = config.training.gdpo, config.global_batch_size, config.model_settings.seq_length
    replicated = config.use_parallel and config.parallel_config.data_parallel > 1
    if sliced or (replicated and config.parallel.parallel_mode != "data_parallel"):
        yield "training.gdpo", "samples from a whole model: use data_parallel alone, with parallel.parallel_mode 0"
    if config.training.tbptt_persist_across_steps:
        yield "training.tbptt_persist_across_steps", "reads streams of a corpus, which GDPO does not have"
    if config.training.startup_autotune.enabled:
        yield "training.startup_autotune", "could choose a batch that is not whole groups; with GDPO set batch_size"
    if rows % gdpo.group_size:
        yield "training.gdpo.group_size", f"is {gdpo.group_size}, which does not divide the global batch of {rows} rows"
    # A fine-tune's seq_length may yet come from its parent.
    if "seq_length" in config.model_settings.model_fields_set and gdpo.max_new_tokens > length:
        yield "training.gdpo.max_new_tokens", f"is {gdpo.max_new_tokens}, more than seq_length ({length})"
