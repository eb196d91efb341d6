"""The calls that `dragon selftest --target ascend` checks."""

from dataclasses import replace
from typing import Any

from dragon_ms.ops.backends.ascend.calls import TWO_CHUNKS, Call
from dragon_ms.ops.bdh.encode import EncodeSpec
from dragon_ms.ops.bdh.gate_decode import GateDecodeSpec
from dragon_ms.ops.bdh.linear_attention import LinearAttentionSpec
from dragon_ms.ops.ssm.decayed_attention import DecayedAttentionSpec
from dragon_ms.ops.ssm.selective_scan import SelectiveScanSpec


def simulated_calls(dtype: str) -> dict[str, Call]:
    """Every size is ragged. The `wide` ones have the tiles, and so the very code, of the jobs in configs/ascend/."""
    typed: dict[str, Any] = {"compute_dtype": dtype}
    wide: dict[str, Any] = {"heads": 2, "width": 140, "neurons": 262, **typed}
    small: dict[str, Any] = {"heads": 2, "width": 21, "neurons": 70, **typed}
    core: dict[str, Any] = {"heads": 2, "key_width": 70, "value_width": 75, **typed}
    rope = LinearAttentionSpec(**wide, rotation="rope", log_decay=(0.0, -0.004))
    gated = replace(rope, log_decay=None)
    return {
        "encode": Call(EncodeSpec(**wide), 2, 75),
        "encode-threshold": Call(EncodeSpec(**small, threshold=0.1), 3, 37),
        "gate-dropout": Call(GateDecodeSpec(**wide, dropout=0.1), 2, 37),
        "gate": Call(GateDecodeSpec(**wide), 2, 37),
        "gate-shared-read": Call(GateDecodeSpec(**small, threshold=0.1, shared_read=True), 3, 37),
        "rope": Call(rope, 2, TWO_CHUNKS, carried=False),
        "rope-state": Call(rope, 2, TWO_CHUNKS),
        "rope-one-chunk": Call(rope, 2, 37, carried=False),
        "gates": Call(gated, 2, TWO_CHUNKS, carried=False),
        "gates-state": Call(gated, 2, TWO_CHUNKS),
        "gates-one-chunk": Call(gated, 2, 37, carried=False),
        "pope-state": Call(LinearAttentionSpec(**small, rotation="pope", log_decay=(-0.01, -20.0)), 3, 150),
        "alibi": Call(LinearAttentionSpec(**small, rotation="none", log_decay=(-1.0, -0.003)), 2, 270, carried=False),
        "decay-by-token": Call(DecayedAttentionSpec(**core, by_key=False), 3, 135),
        "decay-by-key": Call(DecayedAttentionSpec(**core, by_key=True), 2, 270),
        "scan": Call(SelectiveScanSpec(channels=150, state_size=13, **typed), 3, 19),
    }


def device_calls(dtype: str) -> dict[str, Call]:
    """Sizes worth timing: a layer of the 25M model, and the other memories beside it."""
    typed: dict[str, Any] = {"compute_dtype": dtype}
    layer: dict[str, Any] = {"heads": 4, "width": 256, "neurons": 8192, **typed}
    specs = {
        "encode": EncodeSpec(**layer),
        "gate-dropout": GateDecodeSpec(**layer, dropout=0.1),
        "rope": LinearAttentionSpec(**layer, rotation="rope", log_decay=(0.0,) * 4),
        "gates": LinearAttentionSpec(**layer, rotation="rope", log_decay=None),
        "decay-by-token": DecayedAttentionSpec(heads=8, key_width=128, value_width=64, by_key=False, **typed),
        "decay-by-key": DecayedAttentionSpec(heads=4, key_width=1024, value_width=256, by_key=True, **typed),
        "scan": SelectiveScanSpec(channels=512, state_size=16, **typed),
    }
    return {name: Call(spec, 2, 2048, carried=False) for name, spec in specs.items()}
