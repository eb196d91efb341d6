"""From the `quant` table to how each product runs."""

from typing import Literal

from dragon_ms.config.model.low_bit import UNQUANTISED, WEIGHT_OF_TARGET, Quant
from dragon_ms.ops.low_bit.formats import ACTIVATION_LEVELS, FLOAT_BITS, SAVED_BITS, WEIGHT_BITS, Formats

Runtime = Literal[
    "fake_quant_reference", "packed_reference", "packed_native_inference", "packed_native_training_forward"
]


def runtime_of(quant: Quant, native: bool, packed: bool = False) -> Runtime:
    """`native`: the C++ operators run. `packed`: the model holds packed weights in place of master weights."""
    if packed:
        return "packed_native_inference" if native else "packed_reference"
    return "packed_native_training_forward" if native and quant.asks_for_integer_training else "fake_quant_reference"


def quantised_weights(quant: Quant) -> dict[str, int]:
    """The bits of each weight that has codes, by the weight's name."""
    formats = quant.weight_formats
    return {WEIGHT_OF_TARGET[target]: WEIGHT_BITS[name] for target, name in formats.items() if name != UNQUANTISED}


def product_formats(quant: Quant, packed: bool) -> dict[str, Formats]:
    """By the weight's name."""
    formats = dict.fromkeys(WEIGHT_OF_TARGET.values(), Formats())
    levels, saved = ACTIVATION_LEVELS[quant.act_format], quant.saved_activations
    for target, weight_format in quant.weight_formats.items():
        has_codes = weight_format != UNQUANTISED
        formats[WEIGHT_OF_TARGET[target]] = Formats(
            weight_bits=WEIGHT_BITS[weight_format],
            input_levels=levels,
            output_levels=levels if quant.quantises_neurons and target != "encoder" else 0,
            saved_bits=SAVED_BITS[saved.format] if saved.enabled else FLOAT_BITS,
            packed=packed and has_codes,
            integer=has_codes and levels > 0 and (packed or quant.asks_for_integer_training),
        )
    return formats


def scale_name(weight: str) -> str:
    """The tensor that goes with a packed weight."""
    return f"{weight}.scale"
