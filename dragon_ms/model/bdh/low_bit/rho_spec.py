"""A memory's state as it is stored between calls."""

import math
from dataclasses import replace

from dragon_ms.config.model.low_bit import RHO_BLOCK, Rho
from dragon_ms.errors import ConfigError
from dragon_ms.model.declarations import StateSpec

COMPRESSED_BITS = {"int8_block_exp": 8, "ternary_block_exp": 2, "binary_block_exp": 1}


def stored_specs(rho: Rho, specs: tuple[StateSpec, ...]) -> tuple[StateSpec, ...]:
    """`specs` are a memory's own, with rho first. Compression turns that into bytes of codes and their scales."""
    if not rho.is_lossy:
        return specs
    state, *others = specs
    assert state.name == "rho"
    if rho.compression == "none":
        return replace(state, dtype="bfloat16"), *others
    heads, *inner = state.sizes.values()
    if math.prod(inner) % RHO_BLOCK:
        raise ConfigError(f"rho.compression needs a multiple of {RHO_BLOCK} values a head, but a layer has {inner}.")
    blocks = {"heads": heads, "blocks": math.prod(inner) // RHO_BLOCK}
    block_bytes = RHO_BLOCK * COMPRESSED_BITS[rho.compression] // 8
    codes = StateSpec("rho", blocks | {"block_bytes": block_bytes}, "bhn_", dtype="uint8")
    return codes, StateSpec("rho_scale", blocks, "bhn"), *others
