"""All chunks at once: scores inside each chunk, and one state for each border between them."""

import mindspore as ms
from mindspore import Tensor, ops

from dragon_ms.ops.bdh.linear_attention import LinearAttentionSpec
from dragon_ms.ops.bdh.linear_attention.links import ChunkLinks, GatedLinks
from dragon_ms.ops.bdh.linear_attention.rotation import Pope, Rope
from dragon_ms.ops.core.axes import over
from dragon_ms.ops.core.implementation import Implementation
from dragon_ms.ops.core.product import Product
from dragon_ms.ops.core.sequence import Span, ToFloat32

LONGEST_CHUNK = 256


class PlainLinearAttention(Implementation):
    implements = LinearAttentionSpec

    def __init__(self, spec: LinearAttentionSpec) -> None:
        super().__init__(spec)
        self.one_chunk, self.widen = spec.one_chunk, ToFloat32()
        self.rotate = Pope() if spec.rotation == "pope" else Rope(spec.neurons) if spec.rotation == "rope" else None
        self.links = GatedLinks() if spec.log_decay is None else ChunkLinks(spec.log_decay)
        self.fit_gates = Span("hb__", 3)
        self.fit_keys, self.fit_values, self.fit_resets = Span("hb_n", 2), Span("b_d", 1), Span("b_", 1)
        self.ones = ops.ones((spec.heads, 1, 1, 1, 1), ms.float32)
        self.spread = over(ops.Mul(), "_b__d", "h____")
        dtype = spec.core.compute_dtype
        self.scores = Product("hb__n", "hb__n", dtype, transpose_b=True)
        self.mask = over(ops.Mul(), "hb___", "hb___")
        self.mix = Product("hb___", "hb__d", dtype)
        self.weigh = over(ops.Mul(), "hb__d", "hb___")
        self.write = Product("hb__n", "hb__d", dtype, transpose_a=True)
        self.read = Product("hb__n", "hb_nd", dtype)
        self.carry = Product("hb__", "hb_n", "float32")
        self.take_links, self.take_states = over(ops.StridedSlice(), "hb__"), over(ops.StridedSlice(), "hb_nd")
        self.prepend = over(ops.Concat(2), "hb_nd", "hb_nd")
        self.heads_first, self.rows_first = over(ops.Transpose(), "bhnd"), over(ops.Transpose(), "hbnd")
        self.add, self.trim = over(ops.Add(), "hb__d", "hb__d"), Span("hb_d", 2)

    def border_states(self, writes: Tensor, across: Tensor, state: Tensor | None) -> Tensor:
        """rho at each border, [H, B, K + 1, features, D], from each chunk's own writes and the first state."""
        heads, rows, chunks, features, width = writes.shape
        if state is None:
            across = self.take_links(across, (0, 0, 0, 1), across.shape, (1, 1, 1, 1))
        else:
            first = self.heads_first(state, (1, 0, 2, 3)).reshape(heads, rows, 1, features, width)
            writes = self.prepend((first, writes))
        states = self.carry(across, writes.reshape(heads, rows, -1, features * width))
        return states.reshape(heads, rows, chunks + 1, features, width)

    def construct(
        self,
        x: Tensor,
        u: Tensor,
        frequencies: Tensor,
        positions: Tensor,
        resets: Tensor,
        lengths: Tensor,
        state: Tensor | None,
        gates: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        x = self.widen(x)
        q = self.rotate(x, frequencies, positions) if self.rotate is not None else x
        heads, rows, length, features = q.shape
        width = u.shape[2]
        chunks = 1 if self.one_chunk else (length + LONGEST_CHUNK - 1) // LONGEST_CHUNK
        size = (length + chunks - 1) // chunks
        padded = chunks * size
        q = self.fit_keys(q, 0, padded).reshape(heads, rows, chunks, size, features)
        v = self.spread(self.fit_values(u, 0, padded).reshape(1, rows, chunks, size, width), self.ones)
        resets = self.fit_resets(resets, 0, padded)
        if gates is None:
            # One by one: the partitioner gathers the whole of a tensor that is hidden in a tuple.
            within, write, read, across = [ops.stop_gradient(link) for link in self.links(resets, lengths, chunks)]
        else:
            within, write, read, across = self.links(self.fit_gates(gates, 0, padded), resets, lengths, chunks)

        a = self.mix(self.mask(self.scores(q, q), within), v)
        if state is not None or chunks > 1:
            states = self.border_states(self.write(q, self.weigh(v, write)), across, state)
            origin, step = (0, 0, 0, 0, 0), (1, 1, 1, 1, 1)
            before = self.take_states(states, origin, (heads, rows, chunks, features, width), step)
            a = self.add(a, self.weigh(self.read(q, before), read))
            if state is not None:
                last = self.take_states(states, (0, 0, chunks, 0, 0), states.shape, step)
                state = self.rows_first(last.reshape(heads, rows, features, width), (1, 0, 2, 3))
        return self.trim(a.reshape(heads, rows, padded, width), 0, length), state
