"""All chunks at once: scores inside each chunk, and a scan of the states at their borders."""

import mindspore as ms
from mindspore import Tensor, nn, ops

from dragon_ms.ops.core.axes import over
from dragon_ms.ops.core.implementation import Implementation
from dragon_ms.ops.core.linear_scan import ChunkScan
from dragon_ms.ops.core.product import Product
from dragon_ms.ops.core.sequence import Span, TokenFlags
from dragon_ms.ops.ssm.decayed_attention import DecayedAttentionSpec
from dragon_ms.ops.ssm.decayed_attention.decays import KEY_CHUNK, KeyDecay, TokenDecay


class OneToken(nn.Cell):
    """The recurrence itself, for decoding. The state is [H, B, K, V]."""

    def __init__(self, spec: DecayedAttentionSpec) -> None:
        super().__init__()
        axes = spec.axes
        self.invert, self.clear = over(ops.Sub(), "", "_b__"), over(ops.Mul(), axes("hbn_"), "_b__")
        self.mask = over(ops.Mul(), axes("hb__"), "_b__")
        self.mask_decay = over(ops.Mul(), "h_n_" if spec.by_key else "_b__", "_b__")
        self.exp, self.fade = over(ops.Exp(), axes("hbn_")), over(ops.Mul(), axes("hbn_"), axes("hbn_"))
        self.read = Product(axes("hb_n"), axes("hbn_"), spec.compute_dtype)
        self.write = Product(axes("hb_n"), axes("hb__"), spec.compute_dtype, transpose_a=True)
        self.add = over(ops.Add(), axes("hbn_"), axes("hbn_"))

    def construct(
        self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, real: Tensor, starts: Tensor, state: Tensor
    ) -> tuple[Tensor, Tensor]:
        real, starts = real.reshape(1, -1, 1, 1), starts.reshape(1, -1, 1, 1)
        state = self.clear(state, self.invert(1.0, starts))
        decay = self.exp(self.mask_decay(log_decay.reshape((*log_decay.shape[:2], -1, 1)), real))
        return self.mask(self.read(q, state), real), self.add(
            self.fade(state, decay), self.write(k, self.mask(v, real))
        )


class Chunks(nn.Cell):
    def __init__(self, spec: DecayedAttentionSpec) -> None:
        super().__init__()
        axes, dtype = spec.axes, spec.compute_dtype
        keys, values = axes("hb__n"), axes("hb___")
        self.by_key, self.size = spec.by_key, KEY_CHUNK if spec.by_key else spec.chunk_size
        self.fit_keys, self.fit_values, self.fit_flags = Span(axes("hb_n"), 2), Span(axes("hb__"), 2), Span("b_", 1)
        self.decay = KeyDecay(dtype) if spec.by_key else TokenDecay(dtype)
        self.exp, self.fade = over(ops.Exp(), keys), over(ops.Mul(), keys, keys)
        self.write = Product(keys, values, dtype, transpose_a=True)
        self.carry = ChunkScan(axes("hbn"), levels=2)
        self.mix, self.read = Product(values, values, dtype), Product(keys, axes("hb_n_"), dtype)
        self.add = over(ops.Add(), values, values)

    def construct(
        self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, real: Tensor, starts: Tensor, state: Tensor
    ) -> tuple[Tensor, Tensor]:
        heads, rows, length, _ = q.shape
        size = self.size if self.by_key else min(self.size, length)
        chunks = (length + size - 1) // size
        padded, chunked = chunks * size, (heads, rows, chunks, size, -1)
        q, k = self.fit_keys(q, 0, padded).reshape(chunked), self.fit_keys(k, 0, padded).reshape(chunked)
        v = self.fit_values(v, 0, padded).reshape(chunked)
        real = self.fit_flags(real, 0, padded).reshape(1, rows, chunks, size)
        starts = self.fit_flags(starts, 0, padded).reshape(real.shape)
        if not self.by_key:
            log_decay = self.fit_keys(log_decay, 0, padded)

        scores, read, write, across = self.decay(q, k, log_decay, real, starts)
        writes = self.write(self.fade(k, self.exp(write)), v)
        lanes = across.shape[3]  # keys that share a decay are scanned as one long row
        first, final = self.carry(across, writes.reshape((*across.shape, -1)), state.reshape(heads, rows, lanes, -1))
        o = self.add(self.mix(scores, v), self.read(self.fade(q, self.exp(read)), first.reshape(writes.shape)))
        return self.fit_values(o.reshape(heads, rows, padded, -1), 0, length), final.reshape(state.shape)


class PlainDecayedAttention(Implementation):
    implements = DecayedAttentionSpec

    def __init__(self, spec: DecayedAttentionSpec) -> None:
        super().__init__(spec)
        self.flags, self.one_token, self.chunks = TokenFlags(), OneToken(spec), Chunks(spec)
        self.ones = ops.ones((spec.heads, 1, 1, 1), ms.float32)
        self.spread = over(ops.Mul(), "_b__", spec.axes("h___"))
        self.heads_first = over(ops.Transpose(), spec.axes("bhn_"))
        self.rows_first = over(ops.Transpose(), spec.axes("hbn_"))

    def construct(
        self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, resets: Tensor, lengths: Tensor, state: Tensor
    ) -> tuple[Tensor, Tensor]:
        if v.shape[0] != q.shape[0]:
            v = self.spread(v, self.ones)
        real, starts = self.flags(resets, lengths)
        attend = self.one_token if q.shape[2] == 1 else self.chunks
        o, state = attend(q, k, v, log_decay, real, starts, self.heads_first(state, (1, 0, 2, 3)))
        return o, self.rows_first(state, (1, 0, 2, 3))
