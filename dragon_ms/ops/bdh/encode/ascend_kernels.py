"""Encode in Triton. u and the encoder come in the compute type, and so does x."""

import triton.language as tl

from dragon_ms.ops.backends.ascend.calls import Case, Values
from dragon_ms.ops.backends.ascend.runner import Array, Runner, type_name
from dragon_ms.ops.backends.ascend.tiles import count, depth_tile, kernel, load_tile, share, store_tile, summed, tile
from dragon_ms.ops.bdh.encode import EncodeSpec

TOKEN_TILE = 128


@kernel
def encode(
    u, encoder, x, tokens, width, neurons,
    THRESHOLD: tl.constexpr, TOKENS: tl.constexpr, WIDTH: tl.constexpr, NEURONS: tl.constexpr,
):  # fmt: skip
    """A program takes one tile of one head's neurons through all tokens."""
    tiles = tl.cdiv(neurons, NEURONS)
    head, n = tl.program_id(0) // tiles, tl.program_id(0) % tiles * NEURONS
    for t in range(0, tokens, TOKENS):
        drive = tl.zeros((TOKENS, NEURONS), tl.float32)
        for d in range(0, width, WIDTH):
            weights = load_tile(encoder, head * width + d, n, (head + 1) * width, neurons, WIDTH, NEURONS)
            drive = tl.dot(load_tile(u, t, d, tokens, width, TOKENS, WIDTH), weights, drive)
        store_tile(x, head * tokens + t, n, (head + 1) * tokens, neurons, tl.maximum(drive - THRESHOLD, 0.0))


@kernel
def encode_drive_gradient(x, d_read, d_gated, d_drive, rows, neurons, ROWS: tl.constexpr, NEURONS: tl.constexpr):
    """Adds the gradients from x's two readers and passes them through the ReLU, for the cube to read directly."""
    for row in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        for n in range(0, neurons, NEURONS):
            total = load_tile(d_read, row, n, rows, neurons, ROWS, NEURONS).to(tl.float32)
            total += load_tile(d_gated, row, n, rows, neurons, ROWS, NEURONS).to(tl.float32)
            fired = load_tile(x, row, n, rows, neurons, ROWS, NEURONS).to(tl.float32) > 0
            store_tile(d_drive, row, n, rows, neurons, tl.where(fired, total, 0.0))


@kernel
def encode_input_gradient(
    d_drive, encoder, parts, tokens, width, neurons, span,
    TOKENS: tl.constexpr, WIDTH: tl.constexpr, NEURONS: tl.constexpr,
):  # fmt: skip
    """parts[head, span of neurons] = d_drive encoder^T."""
    token_tiles, spans = tl.cdiv(tokens, TOKENS), tl.cdiv(neurons, span)
    part, t = tl.program_id(0) // token_tiles, tl.program_id(0) % token_tiles * TOKENS
    head, first = part // spans, part % spans * span
    for d in range(0, width, WIDTH):
        total = tl.zeros((TOKENS, WIDTH), tl.float32)
        for n in range(first, tl.minimum(first + span, neurons), NEURONS):
            slopes = load_tile(d_drive, head * tokens + t, n, (head + 1) * tokens, neurons, TOKENS, NEURONS)
            weights = load_tile(encoder, head * width + d, n, (head + 1) * width, neurons, WIDTH, NEURONS)
            total = tl.dot(slopes, tl.trans(weights), total)
        store_tile(parts, part * tokens + t, d, (part + 1) * tokens, width, total)


@kernel
def encode_weight_gradient(
    u, d_drive, d_encoder, tokens, width, neurons, TOKENS: tl.constexpr, WIDTH: tl.constexpr, NEURONS: tl.constexpr
):
    """d_encoder[head] = u^T d_drive."""
    tiles = tl.cdiv(neurons, NEURONS)
    head, n = tl.program_id(0) // tiles, tl.program_id(0) % tiles * NEURONS
    for d in range(0, width, WIDTH):
        total = tl.zeros((WIDTH, NEURONS), tl.float32)
        for t in range(0, tokens, TOKENS):
            slopes = load_tile(d_drive, head * tokens + t, n, (head + 1) * tokens, neurons, TOKENS, NEURONS)
            total = tl.dot(tl.trans(load_tile(u, t, d, tokens, width, TOKENS, WIDTH)), slopes, total)
        store_tile(d_encoder, head * width + d, n, (head + 1) * width, neurons, total)


def forward(run: Runner, spec: EncodeSpec, u: Array, encoder: Array) -> tuple[Array]:
    (rows, length, width), (heads, _, neurons), dtype = u.shape, encoder.shape, type_name(u)
    tokens, across = rows * length, tile(neurons, 128)
    x = run.empty((heads, rows, length, neurons), dtype)
    run.launch(
        encode, heads * count(neurons, across), u, encoder, x, tokens, width, neurons,
        THRESHOLD=float(spec.threshold), TOKENS=TOKEN_TILE, WIDTH=depth_tile(width, dtype), NEURONS=across,
    )  # fmt: skip
    return (x,)


def backward(
    run: Runner, spec: EncodeSpec, u: Array, encoder: Array, x: Array, d_read: Array, d_gated: Array
) -> tuple[Array, Array]:
    """The gradients of u and the encoder, from x's gradients through the memory and through the gate."""
    (rows, length, width), (heads, _, neurons), dtype = u.shape, encoder.shape, type_name(u)
    tokens = rows * length
    d_drive, across = run.empty(x.shape, dtype), tile(neurons, 512)
    down = 4096 // across
    run.launch(
        encode_drive_gradient, min(count(heads * tokens, down), 4096), x, d_read, d_gated, d_drive, heads * tokens,
        neurons, ROWS=down, NEURONS=across,
    )  # fmt: skip

    down, depth = TOKEN_TILE, depth_tile(neurons, dtype)
    span = share(neurons, depth, heads * count(tokens, down))
    parts = run.empty((heads * count(neurons, span), tokens, width), "float32")
    run.launch(
        encode_input_gradient, parts.shape[0] * count(tokens, down), d_drive, encoder, parts, tokens, width, neurons,
        span, TOKENS=down, WIDTH=tile(width, 128), NEURONS=depth,
    )  # fmt: skip

    d_encoder, across = run.empty(encoder.shape, dtype), tile(neurons, 128)
    run.launch(
        encode_weight_gradient, heads * count(neurons, across), u, d_drive, d_encoder, tokens, width, neurons,
        TOKENS=depth_tile(2 * TOKEN_TILE, dtype), WIDTH=tile(width, 128), NEURONS=across,
    )  # fmt: skip
    return summed(run, parts, u.shape, dtype), d_encoder


class _EncodeCase(Case):
    """x comes out twice, and the backward kernels read it."""

    def run(self, runner: Runner) -> dict[str, Array]:
        u, encoder = self.inputs.values()
        (x,) = forward(runner, self.spec, u, encoder)
        return self.named((x, x), backward(runner, self.spec, u, encoder, x, *self.slopes.values()))

    def reference(self, inputs: list[Array], slopes: list[Array]) -> dict[str, Array]:
        return self.named([self.spec.forward(*inputs)] * 2, self.spec.backward(*inputs, sum(slopes)))


def case(spec: EncodeSpec, values: Values, rows: int, length: int, carried: bool) -> Case:
    inputs = {
        "u": values.factor(rows, length, spec.width),
        "encoder": values.factor(spec.heads, spec.width, spec.neurons),
    }
    slopes = {name: values.normal(spec.heads, rows, length, spec.neurons) for name in ("x", "x_for_gate")}
    return _EncodeCase(spec, inputs, slopes, ("u", "encoder"))
