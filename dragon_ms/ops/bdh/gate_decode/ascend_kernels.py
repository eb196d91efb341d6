"""Gate-and-decode in Triton. No tensor ever holds g or y: each kernel makes them again, a tile at a time."""

from typing import Any

import numpy as np
import triton
import triton.language as tl

from dragon_ms.ops.backends.ascend.calls import Case, Values
from dragon_ms.ops.backends.ascend.runner import Array, Runner, type_name
from dragon_ms.ops.backends.ascend.tiles import (
    bit_field,
    count,
    kernel,
    load_span,
    load_tile,
    share,
    store_tile,
    summed,
    tile,
    whole_width,
)
from dragon_ms.ops.bdh.gate_decode import GateDecodeSpec
from dragon_ms.ops.core import dropout
from dragon_ms.ops.core.dropout import drop_below


@triton.jit
def _dropout(values, token_keys, neuron_keys, t, tokens, neuron, neuron_end, RATE: tl.constexpr, LIMIT: tl.constexpr):
    """The rule of `ops.dropout`, on the tile whose corner is (t, neuron)."""
    if token_keys is not None:
        down = load_span(token_keys, t, tokens, values.shape[0])
        across = load_span(neuron_keys, neuron, neuron_end, values.shape[1])
        number = bit_field(down, 0, 15)[:, None] * bit_field(across, 0, 15)[None, :]
        number += bit_field(down, 15, 15)[:, None] * bit_field(across, 15, 15)[None, :]
        values = tl.where(bit_field(number, 0, 15).to(tl.float32) >= LIMIT, values * (1 / (1 - RATE)), 0.0)
    return values


@kernel
def gate_decode(
    x, a, encoder_v, decoder, token_keys, neuron_keys, parts, tokens, width, neurons, read_heads, span,
    THRESHOLD: tl.constexpr, RATE: tl.constexpr, LIMIT: tl.constexpr,
    TOKENS: tl.constexpr, WIDTH: tl.constexpr, NEURONS: tl.constexpr,
):  # fmt: skip
    """parts[head, span of neurons] = y decoder, for one tile of tokens."""
    token_tiles, spans = tl.cdiv(tokens, TOKENS), tl.cdiv(neurons, span)
    part, t = tl.program_id(0) // token_tiles, tl.program_id(0) % token_tiles * TOKENS
    head, first = part // spans, part % spans * span
    reader = head % read_heads
    read = load_tile(a, reader * tokens + t, 0, (reader + 1) * tokens, width, TOKENS, WIDTH)
    total = tl.zeros((TOKENS, WIDTH), tl.float32)
    for n in range(first, tl.minimum(first + span, neurons), NEURONS):
        neuron, neuron_end = head * neurons + n, (head + 1) * neurons
        drive = tl.dot(read, load_tile(encoder_v, head * width, n, (head + 1) * width, neurons, WIDTH, NEURONS))
        firing = load_tile(x, head * tokens + t, n, (head + 1) * tokens, neurons, TOKENS, NEURONS).to(tl.float32)
        y = firing * tl.maximum(drive - THRESHOLD, 0.0)
        y = _dropout(y, token_keys, neuron_keys, t, tokens, neuron, neuron_end, RATE, LIMIT)
        total = tl.dot(y.to(read.dtype), load_tile(decoder, neuron, 0, neuron_end, width, NEURONS, WIDTH), total)
    store_tile(parts, part * tokens + t, 0, (part + 1) * tokens, width, total)


@kernel
def gate_input_gradients(
    x, a, encoder_v, decoder, token_keys, neuron_keys, d_output, d_x, d_a_parts,
    tokens, width, neurons, read_heads, span,
    THRESHOLD: tl.constexpr, RATE: tl.constexpr, LIMIT: tl.constexpr,
    TOKENS: tl.constexpr, WIDTH: tl.constexpr, NEURONS: tl.constexpr,
):  # fmt: skip
    """d_x, and d_a for each head and span of neurons, for one tile of tokens."""
    token_tiles, spans = tl.cdiv(tokens, TOKENS), tl.cdiv(neurons, span)
    part, t = tl.program_id(0) // token_tiles, tl.program_id(0) % token_tiles * TOKENS
    head, first = part // spans, part % spans * span
    reader = head % read_heads
    read = load_tile(a, reader * tokens + t, 0, (reader + 1) * tokens, width, TOKENS, WIDTH)
    slopes = load_tile(d_output, t, 0, tokens, width, TOKENS, WIDTH)
    d_a = tl.zeros((TOKENS, WIDTH), tl.float32)
    for n in range(first, tl.minimum(first + span, neurons), NEURONS):
        neuron, neuron_end = head * neurons + n, (head + 1) * neurons
        weights = load_tile(encoder_v, head * width, n, (head + 1) * width, neurons, WIDTH, NEURONS)
        g = tl.maximum(tl.dot(read, weights) - THRESHOLD, 0.0)
        d_y = tl.dot(slopes, tl.trans(load_tile(decoder, neuron, 0, neuron_end, width, NEURONS, WIDTH)))
        d_y = _dropout(d_y, token_keys, neuron_keys, t, tokens, neuron, neuron_end, RATE, LIMIT)
        store_tile(d_x, head * tokens + t, n, (head + 1) * tokens, neurons, d_y * g)
        firing = load_tile(x, head * tokens + t, n, (head + 1) * tokens, neurons, TOKENS, NEURONS).to(tl.float32)
        d_a = tl.dot(tl.where(g > 0, d_y * firing, 0.0).to(read.dtype), tl.trans(weights), d_a)
    store_tile(d_a_parts, part * tokens + t, 0, (part + 1) * tokens, width, d_a)


@kernel
def gate_weight_gradient(
    x, a, encoder_v, decoder, token_keys, neuron_keys, d_output, gradient, tokens, width, neurons, read_heads,
    OF_DECODER: tl.constexpr, THRESHOLD: tl.constexpr, RATE: tl.constexpr, LIMIT: tl.constexpr,
    TOKENS: tl.constexpr, WIDTH: tl.constexpr, NEURONS: tl.constexpr,
):  # fmt: skip
    """The gradient of the decoder or of encoder_v, for one tile of neurons: L0C has no room to sum both at once."""
    tiles = tl.cdiv(neurons, NEURONS)
    head, n = tl.program_id(0) // tiles, tl.program_id(0) % tiles * NEURONS
    reader, neuron, neuron_end = head % read_heads, head * neurons + n, (head + 1) * neurons
    weights = load_tile(encoder_v, head * width, n, (head + 1) * width, neurons, WIDTH, NEURONS)
    if OF_DECODER:
        total = tl.zeros((NEURONS, WIDTH), tl.float32)
    else:
        total = tl.zeros((WIDTH, NEURONS), tl.float32)
        decoding = load_tile(decoder, neuron, 0, neuron_end, width, NEURONS, WIDTH)
    for t in range(0, tokens, TOKENS):
        read = load_tile(a, reader * tokens + t, 0, (reader + 1) * tokens, width, TOKENS, WIDTH)
        slopes = load_tile(d_output, t, 0, tokens, width, TOKENS, WIDTH)
        g = tl.maximum(tl.dot(read, weights) - THRESHOLD, 0.0)
        kept = load_tile(x, head * tokens + t, n, (head + 1) * tokens, neurons, TOKENS, NEURONS).to(tl.float32)
        kept = _dropout(kept, token_keys, neuron_keys, t, tokens, neuron, neuron_end, RATE, LIMIT)
        if OF_DECODER:
            total = tl.dot(tl.trans((kept * g).to(read.dtype)), slopes, total)
        else:
            d_drive = tl.where(g > 0, kept * tl.dot(slopes, tl.trans(decoding)), 0.0)
            total = tl.dot(tl.trans(read), d_drive.to(read.dtype), total)
    if OF_DECODER:
        store_tile(gradient, neuron, 0, neuron_end, width, total)
    else:
        store_tile(gradient, head * width, n, (head + 1) * width, neurons, total)


def _constants(spec: GateDecodeSpec, x: Array, a: Array, drops: bool) -> dict[str, Any]:
    columns, side = whole_width(a.shape[3])
    side, rate = min(side, 64), spec.dropout if drops else 0
    return {
        "THRESHOLD": float(spec.threshold),
        "RATE": float(rate),
        "LIMIT": float(drop_below(rate)),
        "TOKENS": side,
        "WIDTH": columns,
        "NEURONS": tile(x.shape[3], side),
    }


def _parts(run: Runner, x: Array, a: Array, constants: dict[str, Any]) -> tuple[Array, int, tuple[int, ...]]:
    """For a kernel that sums over neurons: room for its partial sums, its programs and its sizes."""
    (heads, rows, length, neurons), tokens = x.shape, x.shape[1] * x.shape[2]
    token_tiles = count(tokens, constants["TOKENS"])
    span = share(neurons, constants["NEURONS"], heads * token_tiles)
    parts = run.empty((heads * count(neurons, span), rows, length, a.shape[3]), "float32")
    return parts, parts.shape[0] * token_tiles, (tokens, a.shape[3], neurons, a.shape[0], span)


def forward(
    run: Runner,
    spec: GateDecodeSpec,
    x: Array,
    a: Array,
    encoder_v: Array,
    decoder: Array,
    token_keys: Array | None,
    neuron_keys: Array | None,
) -> tuple[Array]:
    """The output in float32, [1, 1, B, T, D]: one term of the sums over split heads and neurons."""
    constants = _constants(spec, x, a, token_keys is not None)
    parts, programs, sizes = _parts(run, x, a, constants)
    run.launch(gate_decode, programs, x, a, encoder_v, decoder, token_keys, neuron_keys, parts, *sizes, **constants)
    return (summed(run, parts, (1, 1, *parts.shape[1:]), "float32"),)


def backward(
    run: Runner,
    spec: GateDecodeSpec,
    x: Array,
    a: Array,
    encoder_v: Array,
    decoder: Array,
    token_keys: Array | None,
    neuron_keys: Array | None,
    d_output: Array,
) -> tuple[Array, Array, Array, Array]:
    """The gradients of x, a, encoder_v and the decoder."""
    constants, dtype = _constants(spec, x, a, token_keys is not None), type_name(x)
    inputs = (x, a, encoder_v, decoder, token_keys, neuron_keys, summed(run, d_output, a.shape[1:], dtype))
    d_x, d_encoder_v, d_decoder = (run.empty(tensor.shape, dtype) for tensor in (x, encoder_v, decoder))
    parts, programs, sizes = _parts(run, x, a, constants)
    run.launch(gate_input_gradients, programs, *inputs, d_x, parts, *sizes, **constants)
    programs = x.shape[0] * count(x.shape[3], constants["NEURONS"])
    run.launch(gate_weight_gradient, programs, *inputs, d_encoder_v, *sizes[:4], OF_DECODER=False, **constants)
    run.launch(gate_weight_gradient, programs, *inputs, d_decoder, *sizes[:4], OF_DECODER=True, **constants)
    return d_x, summed(run, parts, a.shape, dtype, groups=a.shape[0]), d_encoder_v, d_decoder


def case(spec: GateDecodeSpec, values: Values, rows: int, length: int, carried: bool) -> Case:
    heads, width, neurons = spec.heads, spec.width, spec.neurons
    token_keys = values.make((rows, length), "int32", lambda _: dropout.token_keys(0, 1, np.arange(rows), length))
    inputs = {
        "x": values.firing(heads, rows, length, neurons),
        "a": values.factor(1 if spec.shared_read else heads, rows, length, width),
        "encoder_v": values.factor(heads, width, neurons),
        "decoder": values.normal(heads, neurons, width, scale=0.25),
        "token_keys": token_keys if spec.dropout else None,
        "neuron_keys": values.make((heads, neurons), "int32", lambda _: dropout.neuron_keys(0, heads, neurons)),
    }
    return Case(spec, inputs, {"output": values.exact(rows, length, width)}, ("x", "a", "encoder_v", "decoder"))
