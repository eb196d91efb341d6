"""Linear attention on the chunked core. Only x and u are kept for the backward pass, which rotates x again."""

import math

import numpy as np

from dragon_ms.ops.backends.ascend.calls import Case, Values
from dragon_ms.ops.backends.ascend.chunked.attention import Chunks, chunk_size
from dragon_ms.ops.backends.ascend.chunked.links import Links, link, weighed
from dragon_ms.ops.backends.ascend.runner import Array, Runner
from dragon_ms.ops.backends.ascend.tiles import summed
from dragon_ms.ops.bdh.linear_attention import LinearAttentionSpec
from dragon_ms.ops.bdh.linear_attention.ascend_gates import gate_gradients
from dragon_ms.ops.bdh.linear_attention.ascend_rotation import rotated


def _prepare(
    run: Runner, q: Array, u: Array, log_decay: Array, resets: Array, lengths: Array, state: Array | None
) -> tuple[Chunks, Links, Array]:
    (heads, _, length, keys), width = q.shape, u.shape[2]
    chunks = Chunks(run, q, width, chunk_size(length, keys, width), carried=state is not None)
    links = link(run, heads, log_decay, resets, lengths, chunks.chunk, write_first=True)
    return chunks, links, weighed(run, u, links.write) if chunks.border_count else None


def forward(
    run: Runner,
    spec: LinearAttentionSpec,
    x: Array,
    u: Array,
    frequencies: Array,
    positions: Array,
    resets: Array,
    lengths: Array,
    state: Array | None,
    log_decay: Array,
) -> tuple[Array, Array | None]:
    """a [1, H, B, T, D] and the last state, both in float32. `log_decay` is [H], for the heads at hand, or gates."""
    q = rotated(run, spec.rotation, x, frequencies, positions)
    chunks, links, written = _prepare(run, q, u, log_decay, resets, lengths, state)
    borders, last = chunks.states(q, written, links.across, state)
    return chunks.read(chunks.scores(q, q, links), u, q, borders, links.read), last


def backward(
    run: Runner,
    spec: LinearAttentionSpec,
    x: Array,
    u: Array,
    frequencies: Array,
    positions: Array,
    resets: Array,
    lengths: Array,
    state: Array | None,
    log_decay: Array,
    d_a: Array,
    d_last: Array | None,
    a: Array | None = None,
) -> tuple[Array, Array, Array | None, Array | None]:
    """The gradients of x, u, the first state and the gates. Only the last needs the forward pass's a."""
    q = rotated(run, spec.rotation, x, frequencies, positions)
    chunks, links, written = _prepare(run, q, u, log_decay, resets, lengths, state)
    d_a = summed(run, d_a, (*x.shape[:3], u.shape[2]), chunks.dtype)
    d_read = weighed(run, d_a, links.read) if chunks.border_count else None
    borders, _ = chunks.states(q, written, links.across, state)
    d_borders, d_state = chunks.states(q, d_read, links.across, d_last, reverse=True)
    d_u = chunks.read(chunks.scores(q, q, links), d_a, q, d_borders, links.write, reverse=True)
    d_q = chunks.key_gradients(chunks.scores(d_a, u, links), (q, d_read, borders), (q, written, d_borders))
    del q, borders, d_borders  # as large as x, and the last kernel needs room
    d_x = rotated(run, spec.rotation, x, frequencies, positions, d_q)
    d_gates = gate_gradients(run, u, d_u, a, d_a, state, d_state, log_decay, lengths) if spec.gated else None
    return d_x, summed(run, d_u, u.shape, chunks.dtype), d_state, d_gates


class _AttentionCase(Case):
    def run(self, runner: Runner) -> dict[str, Array]:
        inputs = [*self.inputs.values(), *self.constants]
        outputs = forward(runner, self.spec, *inputs)
        return self.named(outputs, backward(runner, self.spec, *[*inputs, *self.slopes.values(), outputs[0]]))

    def reference(self, inputs: list[Array], slopes: list[Array]) -> dict[str, Array]:
        """It always takes a state, so it may get an empty one."""
        spec, place = self.spec, list(self.inputs).index("state")
        if is_stateless := inputs[place] is None:
            inputs[place] = slopes[-1] = np.zeros((len(inputs[1]), spec.heads, spec.features, spec.width))
        (a, last), (d_x, d_u, d_state, *d_gates) = spec.forward(*inputs), spec.backward(*inputs, *slopes)
        last, d_state = (None, None) if is_stateless else (last, d_state)
        return self.named((a, last), (d_x, d_u, d_state, d_gates[0] if d_gates else None))


def case(spec: LinearAttentionSpec, values: Values, rows: int, length: int, carried: bool) -> Case:
    heads, width, neurons = spec.heads, spec.width, spec.neurons
    resets, lengths = values.flags(rows, length)
    exponents = np.arange(neurons) if spec.rotation == "pope" else np.arange(neurons) // 2 * 2
    starts = np.resize([0, 32_700, 2**30], rows)[:, None]
    state, d_state = (values.exact(rows, heads, spec.features, width) if carried else None for _ in range(2))
    inputs = {
        "x": values.firing(heads, rows, length, neurons),
        "u": values.normal(rows, length, width, scale=0.25),
        "frequencies": values.make((neurons,), "float32", lambda _: 65536.0 ** (-exponents / neurons) / math.tau),
        "positions": values.make((rows, length), "int32", lambda _: starts + np.arange(length)),
        "resets": resets,
        "lengths": lengths,
        "state": state,
    }
    slopes = {"a": values.normal(heads, rows, length, width, scale=0.25, dtype="float32"), "state": d_state}
    differentiable = "x", "u", "state", "gates"
    if spec.gated:
        return _AttentionCase(
            spec, inputs | {"gates": values.log_decays(heads, rows, 2, length)}, slopes, differentiable
        )
    log_decay = values.make((heads,), "float32", lambda _: spec.log_decay)
    return _AttentionCase(spec, inputs, slopes, differentiable, (log_decay,))
