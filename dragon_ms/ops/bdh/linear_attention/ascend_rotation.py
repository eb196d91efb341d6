"""RoPE and PoPE in Triton.

They are a kernel of their own. Fused, every tile of scores would work out its angles again and pass its operands from
the vector unit to the cube, and the Ascend compiler crashes on neighbouring pairs beside a matrix product.
"""

import triton
import triton.language as tl

from dragon_ms.ops.backends.ascend.runner import Array, Runner, Unsupported, type_name
from dragon_ms.ops.backends.ascend.tiles import (
    bit_field,
    count,
    kernel,
    load_span,
    load_tile,
    share,
    softplus,
    store_tile,
    tile,
)

TILE_ELEMENTS = 2048


@triton.jit
def _angles(positions, frequencies):
    """2 pi frac(position frequency), by the exact sums of 11-bit digits that `rotation.Angles` describes."""
    exact = tl.zeros((positions.shape[0], frequencies.shape[0]), tl.float32)
    rest = exact
    turns = frequencies - tl.floor(frequencies)
    for place in tl.static_range(3):
        digit = bit_field(positions, 11 * place, 11).to(tl.float32)[:, None] * (1 / 2048)
        coarse = tl.floor(turns * 2048.0)
        turns = turns * 2048.0 - coarse
        exact += digit * coarse[None, :]
        rest += digit * turns[None, :]
    phase = exact - tl.floor(exact) + rest
    return (phase - tl.floor(phase + 0.5)) * 6.283185307179586


@triton.jit
def _load_pairs(matrix, row, pair, row_end, pairs, ROWS: tl.constexpr, PAIRS: tl.constexpr):
    values = load_tile(matrix, row, 2 * pair, row_end, 2 * pairs, ROWS, 2 * PAIRS).to(tl.float32)
    return tl.split(tl.reshape(values, (ROWS, PAIRS, 2)))


@triton.jit
def _store_pairs(matrix, row, pair, row_end, pairs, even, odd):
    values = tl.reshape(tl.join(even, odd), (even.shape[0], 2 * even.shape[1]))
    store_tile(matrix, row, 2 * pair, row_end, 2 * pairs, values)


@kernel
def rotate(
    x, d_q, result, frequencies, positions, heads, tokens, pairs, span,
    POPE: tl.constexpr, TOKENS: tl.constexpr, PAIRS: tl.constexpr,
):  # fmt: skip
    """q from x, or the gradient of x where d_q is given. All heads share a tile's sines and cosines."""
    spans = tl.cdiv(pairs, span)
    t, first = tl.program_id(0) // spans * TOKENS, tl.program_id(0) % spans * span
    places = load_span(positions, t, tokens, TOKENS)
    for pair in range(first, tl.minimum(first + span, pairs), PAIRS):
        if POPE:
            rates = load_span(frequencies, pair, pairs, PAIRS)
        else:
            rates, _ = tl.split(tl.reshape(load_span(frequencies, 2 * pair, 2 * pairs, 2 * PAIRS), (PAIRS, 2)))
        angles = _angles(places, rates)
        cos, sin = tl.cos(angles), tl.sin(angles)
        for head in range(heads):
            row, row_end = head * tokens + t, (head + 1) * tokens
            if POPE:
                firing = load_tile(x, row, pair, row_end, pairs, TOKENS, PAIRS).to(tl.float32)
                if d_q is None:
                    size = softplus(firing)
                    _store_pairs(result, row, pair, row_end, pairs, size * cos, size * sin)
                else:
                    even, odd = _load_pairs(d_q, row, pair, row_end, pairs, TOKENS, PAIRS)
                    store_tile(result, row, pair, row_end, pairs, (even * cos + odd * sin) / (1 + tl.exp(-firing)))
            elif d_q is None:
                even, odd = _load_pairs(x, row, pair, row_end, pairs, TOKENS, PAIRS)
                _store_pairs(result, row, pair, row_end, pairs, even * cos - odd * sin, odd * cos + even * sin)
            else:
                even, odd = _load_pairs(d_q, row, pair, row_end, pairs, TOKENS, PAIRS)
                _store_pairs(result, row, pair, row_end, pairs, even * cos + odd * sin, odd * cos - even * sin)


def rotated(run: Runner, kind: str, x: Array, frequencies: Array, positions: Array, d_q: Array | None = None) -> Array:
    """q [H, B, T, features]; or, given its gradient, that of x."""
    if kind == "none":
        return x if d_q is None else d_q
    (heads, rows, length, neurons), pope = x.shape, kind == "pope"
    if not pope and neurons % 2:
        raise Unsupported(f"rope turns pairs, and a rank holds {neurons} neurons of each head")
    tokens, pairs = rows * length, neurons if pope else neurons // 2
    across = tile(pairs, 128)
    down = TILE_ELEMENTS // across
    span = share(pairs, across, count(tokens, 2 * down))
    result = run.empty((heads, rows, length, 2 * pairs if d_q is None else neurons), type_name(x))
    run.launch(
        rotate, count(tokens, down) * count(pairs, span), x if pope or d_q is None else None, d_q, result, frequencies,
        positions, heads, tokens, pairs, span, POPE=pope, TOKENS=down, PAIRS=across,
    )  # fmt: skip
    return result
