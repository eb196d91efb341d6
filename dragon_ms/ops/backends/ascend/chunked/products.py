"""The four matrix products of chunked attention. Gradients are the same products with time reversed.

A group is one head of one row. `borders` [G, borders, K, V] holds the state that each chunk starts from or, reversed,
the gradient of the state that it ends with. Without a carried state (CARRIED false) one of those is zero, and is
neither stored nor multiplied.

Two silent faults of the Ascend compiler shape this file. It drops the update of an accumulator that feeds a product in
its own loop, and it clears an accumulator in its loop's first turn, so not at all if there is none.
"""

import triton
import triton.language as tl

from dragon_ms.ops.backends.ascend.chunked.links import linked
from dragon_ms.ops.backends.ascend.tiles import kernel, load_span, load_tile, store_tile


@triton.jit
def tile_pair(length, chunk, TILE: tl.constexpr):
    """This program's group, and its tiles i >= j of one chunk: the triangle is folded into a rectangle."""
    side, chunks = chunk // TILE, tl.cdiv(length, chunk)
    pairs = side * (side + 1) // 2
    block, pair = tl.program_id(0) // pairs, tl.program_id(0) % pairs
    down, across = pair // (side + 1), pair % (side + 1)
    folded, start = across > down, block % chunks * chunk
    i, j = tl.where(folded, side - 1 - down, down), tl.where(folded, across - down - 1, across)
    return block // chunks, start + i * TILE, start + j * TILE


@triton.jit
def border_row(group, t, length, chunk, keys, REVERSE: tl.constexpr, CARRIED: tl.constexpr):
    """The first row in `borders` of the border that token t meets, and 1; or another, and 0, if it is not stored."""
    stored = tl.cdiv(length, chunk) - 1 + CARRIED
    slot = t // chunk
    if not REVERSE:
        slot += CARRIED - 1
    nearest = tl.minimum(tl.maximum(slot, 0), stored - 1)
    return (group * stored + nearest) * keys, (nearest == slot).to(tl.int32)


@triton.jit
def add_scored(
    total, scores, values, group, source, t, column, length, chunk, width, REVERSE: tl.constexpr
):  # fmt: skip
    """Adds scores values for the tile of tokens at t, or scores^T values."""
    TILE: tl.constexpr = total.shape[0]
    first, end, start = group * length, (group + 1) * length, t // chunk * chunk
    if REVERSE:
        for s in range(t, tl.minimum(start + chunk, length), TILE):
            block = load_tile(values, source * length + s, column, (source + 1) * length, width, TILE, total.shape[1])
            total = tl.dot(tl.trans(load_tile(scores, first + s, t - start, end, chunk, TILE, TILE)), block, total)
    else:
        for s in range(start, t + TILE, TILE):
            block = load_tile(values, source * length + s, column, (source + 1) * length, width, TILE, total.shape[1])
            total = tl.dot(load_tile(scores, first + t, s - start, end, chunk, TILE, TILE), block, total)
    return total


@kernel
def score_chunks(
    readers,
    writers,
    marks,
    scores,
    groups,
    writer_groups,
    length,
    chunk,
    depth,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """scores [G, T, chunk] = (readers writers^T) links. Tiles above the diagonal are never written or read."""
    group, i, j = tile_pair(length, chunk, TILE)
    source, end = group % writer_groups, (group + 1) * length
    total = tl.zeros((TILE, TILE), tl.float32)
    for k in range(0, depth, DEPTH):
        block = load_tile(writers, source * length + j, k, (source + 1) * length, depth, TILE, DEPTH)
        total = tl.dot(load_tile(readers, group * length + i, k, end, depth, TILE, DEPTH), tl.trans(block), total)
    total = linked(total, marks, groups * length, group, length, i, j)
    store_tile(scores, group * length + i, j % chunk, end, chunk, total)


@kernel
def carry_states(
    key_rows, weighted, across, first_state, borders, last_state, heads, rows, length, chunk, keys, width,
    BY_KEY: tl.constexpr, REVERSE: tl.constexpr, TILE: tl.constexpr, KEYS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Walks one tile of keys through the chunks: state = across state + key_rows^T weighted, in float32."""
    CARRIED: tl.constexpr = first_state is not None
    tiles, chunks = tl.cdiv(keys, KEYS), tl.cdiv(length, chunk)
    group, k = tl.program_id(0) // tiles, tl.program_id(0) % tiles * KEYS
    stored, end = chunks - 1 + CARRIED, (group + 1) * length
    state_row = (group % rows * heads + group // rows) * keys  # states lead with rows, and groups with heads
    for v in range(0, width, WIDTH):
        if CARRIED:
            state = load_tile(first_state, state_row + k, v, state_row + keys, width, KEYS, WIDTH)
        else:
            state = tl.zeros((KEYS, WIDTH), tl.float32)
        for step in range(stored):
            index = chunks - 1 - step if REVERSE else step
            row = (group * stored + (stored - 1 - step if REVERSE else step)) * keys
            if CARRIED:
                store_tile(borders, row + k, v, row + keys, width, state)
            written = tl.zeros((KEYS, WIDTH), tl.float32)
            for t in range(group * length + index * chunk, tl.minimum(group * length + (index + 1) * chunk, end), TILE):
                block = load_tile(weighted, t, v, end, width, TILE, WIDTH)
                written = tl.dot(tl.trans(load_tile(key_rows, t, k, end, keys, TILE, KEYS)), block, written)
            slot = group * chunks + index
            if BY_KEY:
                state = state * load_span(across, slot * keys + k, (slot + 1) * keys, KEYS)[:, None] + written
            else:
                state = state * tl.load(across + slot) + written
            if not CARRIED:
                store_tile(borders, row + k, v, row + keys, width, state)
        if CARRIED:
            store_tile(last_state, state_row + k, v, state_row + keys, width, state)


@kernel
def read_values(
    scores, values, key_rows, borders, weights, result, value_groups, length, chunk, keys, width,
    REVERSE: tl.constexpr, CARRIED: tl.constexpr, TILE: tl.constexpr, KEYS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """result = scores values + weights (key_rows border): the output or, reversed, the gradient of v."""
    tiles, columns = tl.cdiv(length, TILE), tl.cdiv(width, WIDTH)
    block, v = tl.program_id(0) // columns, tl.program_id(0) % columns * WIDTH
    group, t = block // tiles, block % tiles * TILE
    first, end = group * length + t, (group + 1) * length
    total = tl.zeros((TILE, WIDTH), tl.float32)
    total = add_scored(total, scores, values, group, group % value_groups, t, v, length, chunk, width, REVERSE)
    if borders is not None:
        row, present = border_row(group, t, length, chunk, keys, REVERSE, CARRIED)
        recalled = tl.zeros((TILE, WIDTH), tl.float32)
        for k in range(0, tl.maximum(keys * present, 1), KEYS):  # one idle turn clears the accumulator
            state = load_tile(borders, row + k, v, row + keys, width, KEYS, WIDTH)
            recalled = tl.dot(load_tile(key_rows, first, k, end, keys, TILE, KEYS), state, recalled)
        total += recalled * (load_span(weights, first, end, TILE) * present.to(tl.float32))[:, None]
    store_tile(result, first, v, end, width, total)


@triton.jit
def add_recalled(
    total, weighted, borders, group, t, k, length, chunk, keys, width,
    REVERSE: tl.constexpr, CARRIED: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Adds weighted border^T for the tile of tokens at t and of keys at k."""
    row, present = border_row(group, t, length, chunk, keys, REVERSE, CARRIED)
    for v in range(0, width * present, WIDTH):
        block = load_tile(weighted, group * length + t, v, (group + 1) * length, width, total.shape[0], WIDTH)
        total = tl.dot(block, tl.trans(load_tile(borders, row + k, v, row + keys, width, total.shape[1], WIDTH)), total)
    return total


@kernel
def key_gradients(
    d_scores, k_rows, d_read, borders, q_rows, written, d_borders, result, length, chunk, keys, width,
    CARRIED: tl.constexpr, TILE: tl.constexpr, KEYS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """The gradient of q where k_rows is given, that of k where q_rows is, and with both their sum. Cube work alone."""
    tiles = tl.cdiv(keys, KEYS)
    group, k = tl.program_id(0) // tiles, tl.program_id(0) % tiles * KEYS
    for t in range(0, length, TILE):
        total = tl.zeros((TILE, KEYS), tl.float32)
        if k_rows is not None:
            total = add_scored(total, d_scores, k_rows, group, group, t, k, length, chunk, keys, False)
        if q_rows is not None:
            total = add_scored(total, d_scores, q_rows, group, group, t, k, length, chunk, keys, True)
        if borders is not None:
            total = add_recalled(total, d_read, borders, group, t, k, length, chunk, keys, width, False, CARRIED, WIDTH)
        if d_borders is not None:
            total = add_recalled(
                total, written, d_borders, group, t, k, length, chunk, keys, width, True, CARRIED, WIDTH
            )
        store_tile(result, group * length + t, k, (group + 1) * length, keys, total)
