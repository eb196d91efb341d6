"""The low-bit parts of a run's manifest. Sizes follow burn_dragon's formulas: they are estimates, not measurements."""

import math
from collections.abc import Mapping
from typing import Any

from dragon_ms.config import Architecture, Config, ModelSettings
from dragon_ms.config.low_bit import Rho, kernels_allowed
from dragon_ms.model.low_bit.formats import runtime_of
from dragon_ms.native import instruction_sets

Json = dict[str, Any]

KERNEL_ABI_VERSION = 1
_SCALE_BYTES = 4
_ELEMENT_BYTES = {
    **{"fp32": 4, "fp16": 2, "bf16": 2, "int8": 1, "uint8_pos_exp": 1, "int4_exp": 1 / 2},
    **{"ternary158": 1 / 4, "packed2": 1 / 4, "sign1": 1 / 8},
    **{"int8_block_exp": 9 / 8, "ternary_block_exp": 3 / 8, "binary_block_exp": 1 / 4},
}
_SAVED_NAMES = {"decoder_x": "x_projection_input", "decoder_y": "y_projection_input", "encoder": "residual_tail_input"}


def model_entries(settings: Architecture) -> Json:
    """What `model_spec` gains; nothing without `quant`."""
    if not (isinstance(settings, ModelSettings) and settings.quant.enable):
        return {}
    quant = settings.quant
    low_bit = {
        "enabled": True,
        "protocol": quant.protocol,
        "training_mode": quant.training_mode,
        "inference_mode": quant.inference_mode,
        "weight_format": quant.weight_format,
        "activation_format": quant.act_format,
        "decoder_x_mode": quant.decoder_x_mode,
        "encoder_mode": quant.encoder_mode,
        "activation_grouping": quant.act_grouping,
        "weight_grouping": quant.weight_grouping,
        "strict_bitnet_reference": quant.strict_bitnet_reference,
        "target_modules": list(quant.target_modules),
        "rho_precision": settings.rho.precision,
        "rho_compression": settings.rho.compression,
    }
    return {"low_bit": low_bit}


def kernel_entries(config: Config, operators: Mapping[str, str] | None) -> Json:
    """What `kernel_spec` gains; nothing without `quant`. `operators` are the forms that run, where a model is built."""
    settings = config.training_model_settings
    if not (isinstance(settings, ModelSettings) and settings.quant.enable):
        return {}
    quant, rows, tokens = settings.quant, config.runner_config.batch_size, config.kernel_block_size
    supported = config.context.device_target == "CPU" and bool(instruction_sets())
    native = operators.get("low_bit_encode") == "native" if operators else supported and kernels_allowed(config)
    saved = quant.saved_activations
    kept = {"low_bit_saved_activation_inventory": inventory(settings, rows, tokens)} if saved.enabled and native else {}
    return {
        "low_bit_kernel_abi_version": KERNEL_ABI_VERSION,
        "low_bit_runtime": runtime_of(quant, native),
        "low_bit_saved_activation_mode": saved.mode if native else "disabled",
        "low_bit_saved_activation_format": saved.format,
        **kept,
        "low_bit_native_supported": supported,
        "low_bit_memory": memory_estimate(settings, rows, tokens),
    }


def inventory(settings: ModelSettings, rows: int, tokens: int) -> Json:
    """What one layer keeps in few bits for the backward pass."""
    saved = settings.quant.saved_activations
    tensors = []
    for target in settings.quant.weight_formats:
        shape = [rows, settings.n_head, tokens, settings.latent_per_head if target == "encoder" else settings.n_embd]
        tensors.append(
            {
                "name": _SAVED_NAMES[target],
                "shape": shape,
                "element_count": math.prod(shape),
                "estimated_bytes": _packed_bytes(math.prod(shape), saved.format),
                "recompute_policy": "recompute_safe_within_window" if saved.recomputes else "quantized_cache_only",
            }
        )
    return {
        "mode": saved.mode,
        "format": saved.format,
        "requires_rho_window_anchor": saved.recomputes,
        "tensors": tensors,
    }


def memory_estimate(settings: ModelSettings, rows: int, tokens: int) -> dict[str, int]:
    quant, width, neurons = settings.quant, settings.n_embd, settings.latent_total
    saved, formats, count = quant.saved_activations, quant.weight_formats, rows * tokens
    inputs = {"decoder_x": width, "decoder_y": settings.n_head * width, "encoder": neurons}
    shell = sum(_packed_bytes(count * inputs[target], quant.act_format) for target in formats)
    kept = _packed_bytes(3 * count * settings.n_layer * width, saved.format) if saved.enabled else 0
    buckets = {
        "master_weight_bytes": 4 * neurons * width * len(formats),
        "execution_weight_bytes": sum(_packed_bytes(neurons * width, name) for name in formats.values()),
        "activation_shell_bytes": shell,
        "saved_activation_bytes": kept // 2 if saved.recomputes else kept,
        "rho_state_bytes": _packed_bytes(rows * settings.n_layer * neurons * width, _rho_format(settings.rho)),
        "workspace_bytes": shell // 2 + (shell // 4 if saved.recomputes else 0),
    }
    buckets["estimated_total_bytes"] = sum(buckets.values())
    return buckets if quant.enable else dict.fromkeys(buckets, 0)


def state_precision(settings: Architecture) -> str:
    """How rho is stored between calls."""
    if isinstance(settings, ModelSettings) and settings.rho.is_lossy:
        return _rho_format(settings.rho).replace("bf16", "bfloat16")
    return "float32"


def _rho_format(rho: Rho) -> str:
    return rho.precision if rho.compression == "none" else rho.compression


def _packed_bytes(count: int, element_format: str) -> int:
    return math.ceil(count * _ELEMENT_BYTES[element_format]) + _SCALE_BYTES
