"""A gated delta rule (Yang et al., 2024) as BDH's memory. docs/extending.md shows how to train it.

Each head keeps S [N, D]. For each token, with the key k = x / |x| and the two gates alpha and beta made from u:

    a = k (alpha S)                    what the past says of this key
    S = alpha S + beta k^T (u - a)     corrected by a share of its error
"""

import math
from functools import cache
from typing import Annotated

import numpy as np
from pydantic import Field

import dragon_ms
from dragon_ms.ops.core.axes import over

ROWS = "b___"  # [B, H, anything, anything]: a parallel layout splits these by batch row alone


@dragon_ms.register
class GatedDeltaRule(dragon_ms.Memory):
    """`first_decay` is alpha before training."""

    def __init__(self, first_decay: Annotated[float, Field(gt=0, lt=1)] = 0.95) -> None:
        self.first_decay = first_decay

    def weights(self, settings):
        shape, logit = (settings.n_embd, settings.n_head), math.log(self.first_decay / (1 - self.first_decay))
        gate = dragon_ms.WeightSpec(shape, "__", lambda rng: rng.normal(0, 0.02, shape), group="attention")
        bias = dragon_ms.WeightSpec((settings.n_head,), "_", lambda rng: logit, decays=False, group="attention")
        return {"delta.alpha": gate, "delta.alpha_bias": bias, "delta.beta": gate}

    def state(self, settings):
        sizes = {"heads": settings.n_head, "neurons": settings.latent_per_head, "width": settings.n_embd}
        return (dragon_ms.StateSpec("rho", sizes, ROWS),)

    def flops_per_token(self, settings):
        """One read and one write of S."""
        return 4 * settings.latent_total * settings.n_embd

    def cell(self, settings, weights, backend):
        return cell_class()(weights)


@cache
def cell_class():
    """MindSpore is imported only here: this file is read with the settings, before a job has set up its ranks."""
    import mindspore as ms
    from mindspore import nn, ops

    @ops.constexpr
    def masks(length):
        """The places [T]; and, each [T, T], the identity, each token's past, and that past in blocks of 1, 2, 4..."""
        t, s = np.ogrid[:length, :length]
        blocks = [(t > s) & ((t ^ s) >> level == 1) for level in range(max((length - 1).bit_length(), 1))]
        return tuple(ms.Tensor(mask.astype(np.float32)) for mask in (np.arange(length), t == s, t > s, *blocks))

    class GatedDeltaCell(nn.Cell):
        """Takes a whole call at once, without a loop over its tokens, at a cost of T^3 log T.

        The writes w = beta (u - a) give a = recalled + scores w, which is a triangular system for w.
        """

        def __init__(self, weights):
            super().__init__()
            self.alpha, self.beta = weights["delta.alpha"], weights["delta.beta"]
            self.alpha_bias = weights["delta.alpha_bias"]
            self.project, self.add_bias = over(ops.MatMul(), "r_", "__"), over(ops.Add(), "r_", "_")
            self.swap, self.rows_first = over(ops.Transpose(), ROWS), over(ops.Transpose(), "_b__")
            self.add, self.sub, self.mul, self.equal, self.matmul = (
                over(operator(), ROWS, ROWS) for operator in (ops.Add, ops.Sub, ops.Mul, ops.Equal, ops.BatchMatMul)
            )
            self.exp, self.neg, self.rsqrt, self.sigmoid, self.softplus, self.cumsum, self.cast = (
                over(operator(), ROWS)
                for operator in (ops.Exp, ops.Neg, ops.Rsqrt, ops.Sigmoid, ops.Softplus, ops.CumSum, ops.Cast)
            )
            self.sum, self.plus = over(ops.ReduceSum(keep_dims=True), ROWS), over(ops.Add(), ROWS, "")
            self.mask, self.shift = over(ops.Mul(), ROWS, "__"), over(ops.Add(), ROWS, "__")
            self.greater = over(ops.Greater(), ROWS, "__")

        def floats(self, flags):
            return ops.stop_gradient(self.cast(flags, ms.float32))

        def flip(self, matrices):
            return self.swap(matrices, (0, 1, 3, 2))

        def by_head(self, logits, batch, length):
            return self.swap(logits.reshape(batch, length, -1, 1), (0, 2, 1, 3))

        def decay(self, log_decay, documents, other_documents):
            """What is left over a span: nothing if a reset lies within it."""
            return self.mul(self.exp(log_decay), self.floats(self.equal(documents, other_documents)))

        def inverse(self, lower, identity, blocks):
            """Of I + lower, from the inverses of ever larger blocks on its diagonal."""
            inverse = self.shift(self.neg(self.mask(lower, blocks[0])), identity)
            for block in blocks[1:]:
                inverse = self.sub(inverse, self.matmul(inverse, self.matmul(self.mask(lower, block), inverse)))
            return inverse

        def construct(self, x, u, state, positions, resets, lengths):
            batch, length, width = u.shape
            constants = masks(length)
            places, identity, past = constants[:3]
            real = self.floats(self.greater(self.floats(lengths.reshape(batch, 1, 1, 1)), places.reshape(length, 1)))
            starts = self.mul(self.floats(resets.reshape(batch, 1, length, 1)), real)
            documents = self.cumsum(starts, 2)

            # Padding neither decays S nor writes to it.
            tokens = u.reshape(batch * length, width)
            logits = self.by_head(self.add_bias(self.project(tokens, self.alpha), self.alpha_bias), batch, length)
            log_alpha = self.mul(self.neg(self.softplus(self.neg(logits))), real)
            beta = self.mul(self.sigmoid(self.by_head(self.project(tokens, self.beta), batch, length)), real)
            x = self.rows_first(x, (1, 0, 2, 3))
            k = self.mul(x, self.rsqrt(self.plus(self.sum(self.mul(x, x), 3), 1e-6)))

            elapsed = self.cumsum(log_alpha, 2)
            spans = self.mask(self.sub(elapsed, self.flip(elapsed)), past)
            between = self.decay(spans, documents, self.flip(documents))
            scores = self.mask(self.mul(self.matmul(k, self.flip(k)), between), past)
            first_document = self.sub(documents, documents)
            error, recalled = u.reshape(batch, 1, length, width), None
            if state is not None:
                recalled = self.mul(self.matmul(k, state[0]), self.decay(elapsed, documents, first_document))
                error = self.sub(error, recalled)
            writes = self.matmul(self.inverse(self.mul(beta, scores), identity, constants[3:]), self.mul(beta, error))
            a = self.matmul(scores, writes)
            if state is None:
                return self.swap(a, (1, 0, 2, 3)), None

            total, last_document = self.sum(log_alpha, 2), self.sum(starts, 2)
            kept = self.mul(state[0], self.decay(total, last_document, self.sum(first_document, 2)))
            faded = self.mul(k, self.decay(self.sub(total, elapsed), documents, last_document))
            after = self.add(kept, self.matmul(self.flip(faded), writes))
            return self.swap(self.add(recalled, a), (1, 0, 2, 3)), (after,)

    return GatedDeltaCell
