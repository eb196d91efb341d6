"""Which variants of the model cannot be combined with each other, or with a parallel layout, and why."""

from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING

from dragon_ms.config.loader.section import BadKey

if TYPE_CHECKING:
    from dragon_ms.config.job import Config

_NOT_DEFINED = "the model defines no order for the recurrence and a memory of windows"
_LOOP = (
    "the recurrence is a loop over windows, which MindSpore's partitioner cannot slice; "
    "train whole replicas, with parallel.parallel_mode: data_parallel"
)
_WINDOWS = "a window's state would have to pass from each segment to the next"

CONFLICTS = {
    ("y_neuron_recurrence", "clocked_slow_memory"): _NOT_DEFINED,
    ("y_neuron_recurrence", "summary_memory"): _NOT_DEFINED,
    ("y_neuron_recurrence", "model_parallel"): _LOOP,
    ("y_neuron_recurrence", "context_parallel"): _LOOP,
    ("y_neuron_recurrence", "pipeline_stage"): _LOOP,
    ("y_neuron_recurrence", "semi_auto_parallel"): _LOOP,
    ("y_neuron_recurrence", "quant"): "the recurrence reads y, which the quantised operators keep to themselves",
    ("y_neuron_recurrence", "rho"): "a rounded rho passes no gradient, and the recurrence stores it after each window",
    ("rollout_fast_steps_per_slow_step", "pipeline_stage"): "a pipeline takes each token through its stages once",
    ("clocked_slow_memory", "context_parallel"): _WINDOWS,
    ("summary_memory", "context_parallel"): _WINDOWS,
}


def check_features(features: Collection[str], prefix: str = "") -> None:
    for (first, second), reason in CONFLICTS.items():
        if first in features and second in features:
            raise BadKey(prefix + first, f"cannot be combined with {second}: {reason}")


def check_job(config: "Config") -> None:
    variants, pipeline = config.model_settings.variants, config.parallel.pipeline_config
    check_features([*variants, *_splits(config)], "model.model_config.")
    if pipeline.cache.enabled and pipeline.communication != "block_residual_cache":
        raise BadKey("parallel.pipeline_config.cache.enabled", "needs communication: block_residual_cache")
    caches = pipeline.communication == "block_residual_cache" and config.parallel_config.pipeline_stage > 1
    if caches and "block_attention_residual" not in variants:
        problem = "is block_residual_cache, which needs the model's residual_connector to be block_attention_residual"
        raise BadKey("parallel.pipeline_config.communication", problem)


def _splits(config: "Config") -> Iterator[str]:
    mesh = config.parallel_config
    if config.use_parallel:
        yield from (key for key in ("model_parallel", "context_parallel", "pipeline_stage") if getattr(mesh, key) > 1)
        if config.parallel.parallel_mode == "semi_auto_parallel" and mesh.data_parallel > 1:
            yield "semi_auto_parallel"
