"""A plan as text and as JSON."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from dragon_ms.config import Config
from dragon_ms.model.weights import parameter_count, weight_specs
from dragon_ms.planning.job_plan import Plan, make_plan
from dragon_ms.planning.stage import StagePlan
from dragon_ms.runtime.launch import Launch

_WIDEST_TABLE = 200
_TO_FIT = (
    "Set recompute_config.recompute, lower runner_config.batch_size, or raise model_parallel, context_parallel "
    "or pipeline_stage."
)


def plan(config: Config) -> None:
    """Makes the plan and prints it. Under `msrun`, one worker does that for all."""
    if Launch.from_environment().is_first:
        print("\n".join(describe(make_plan(config))))


def as_json(plan: Plan) -> dict[str, Any]:
    config, layout, settings = plan.config, plan.layout, plan.config.training_model_settings
    return {
        "output_dir": str(config.output_dir),
        "layout": layout.describe(),
        "ranks": layout.size,
        "parameters": parameter_count(settings),
        "tokens_per_step": config.global_batch_size * settings.seq_length,
        "flops_per_token": settings.training_flops_per_token(config.kernel_block_size),
        "bubble": layout.partition.bubble(layout.micro_batches),
        "max_device_bytes": plan.room_bytes,
        "fits": plan.fits,
        "data": plan.data,
        "stages": [
            {
                "layers": [layer for chunk in layout.partition.chunks_of(index) for layer in chunk],
                "memory_bytes": stage.memory_bytes,
                **asdict(stage),
            }
            for index, stage in enumerate(plan.stages)
        ],
    }


def describe(plan: Plan) -> Iterator[str]:
    config, layout, settings, facts = plan.config, plan.layout, plan.config.training_model_settings, as_json(plan)
    tokens, flops = facts["tokens_per_step"], facts["flops_per_token"]
    yield f"Model:   {facts['parameters']:,} parameters, {settings.n_layer} layers, {settings.compute_dtype}"
    yield f"Layout:  {config.context.device_target}, {layout.describe()}"
    yield (
        f"Step:    {config.global_batch_size:,} x {settings.seq_length:,} tokens, {_scaled(flops, 'FLOPs')} a token, "
        f"{_scaled(tokens * flops / layout.size, 'FLOPs')} a rank"
    )
    if layout.stages > 1:
        yield f"Bubble:  {facts['bubble']:.1%} of a step, with {layout.micro_batches} micro-batches"
    yield ""
    yield from plan.data or ["The data is not on this machine, so it was not checked."]
    for index, stage in enumerate(plan.stages):
        yield ""
        yield from _describe_stage(plan, index, stage)
    yield ""
    if config.context.device_target != "CPU":
        operators = "Ascend kernels" if "triton" in plan.stages[0].operators.values() else "plain operators"
        yield f"Memory is for the {operators}, without the device's workspace and communication buffers."
    if not plan.fits:
        yield f"The job does not fit {_room(plan)}. {_TO_FIT}"
    yield f"Wrote config.json{f' and {layout.size} strategy files' * (layout.size > 1)} to {config.output_dir}"


def _describe_stage(plan: Plan, index: int, stage: StagePlan) -> Iterator[str]:
    layout = plan.layout
    chunks = layout.partition.chunks_of(index)
    ranks = _span(range(stage.rank, stage.rank + layout.stage_size))
    recomputed = sum(layer in layout.recomputed for chunk in chunks for layer in chunk)
    yield (
        f"Stage {index}: rank{'s' * (layout.stage_size > 1)} {ranks}; layers {', '.join(map(_span, chunks))}"
        + f" ({recomputed} recomputed)" * bool(recomputed)
    )
    specs = weight_specs(plan.config.training_model_settings)
    slices = dict.fromkeys(  # layers with weights of their own share a row
        (re.sub(r"^layers\.\d+\.", "layers.*.", name), str(list(specs[name].shape)), str(list(shape)))
        for name, shape in stage.slices.items()
    )
    yield from _table([("weight", "whole", "a rank's slice"), *slices])
    verdict = "fits" if stage.memory_bytes <= plan.room_bytes else "DOES NOT FIT"
    yield (
        f"  Memory a rank: {_bytes(stage.memory_bytes)} ({_bytes(stage.resident_bytes)} of weights and optimizer "
        f"state, {_bytes(stage.activation_bytes)} of activations); {verdict} {_room(plan)}"
    )
    yield f"  Traffic a rank: {_bytes(sum(kind.sent_bytes for kind in stage.traffic))} sent in a step"
    rows = [(t.operation, t.across, f"{t.calls:,}", _bytes(t.bytes), _bytes(t.sent_bytes)) for t in stage.traffic]
    if rows:
        yield from _table([("collective", "across", "calls", "tensors", "sent"), *rows])


def _room(plan: Plan) -> str:
    context = plan.config.context
    if context.device_target == "CPU":
        return f"a rank's {_bytes(plan.room_bytes)} of this machine"
    if plan.device and plan.is_limited_by_device:
        return f"the {_bytes(plan.room_bytes)} of this machine's {plan.device.chip}"
    return f"max_device_memory {context.max_device_memory}"


def _table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    table = Table.grid(padding=(0, 2))
    for row in rows:
        table.add_row(*map(Text, row))
    for line in Console(width=_WIDEST_TABLE).render_lines(table, pad=False):
        yield "    " + "".join(segment.text for segment in line).rstrip()


def _span(numbers: range) -> str:
    return str(numbers[0]) if len(numbers) == 1 else f"{numbers[0]}-{numbers[-1]}"


def _bytes(count: float) -> str:
    power = min(max(int(count).bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{count:.0f} B"


def _scaled(count: float, unit: str) -> str:
    power = min((len(str(int(count))) - 1) // 3, 6)
    return f"{count / 1000**power:.1f} {' kMGTPE'[power].strip()}{unit}"
