"""The packed format of x that the C++ operators share; `tile.h` describes it."""

from collections.abc import Sequence

BLOCK = 64  # tokens
PACKED_WIDTH = BLOCK + 2  # room for a neuron's values over a block, and for its 64-bit mask
PACKED_AXES = "hb_n_"


def block_count(length: int) -> int:
    return (length + BLOCK - 1) // BLOCK


def packed_shape(u: Sequence[int], encoder: Sequence[int]) -> list[int]:
    return [encoder[0], u[0], block_count(u[1]), encoder[2], PACKED_WIDTH]
