from collections.abc import Sequence

from mindspore import Tensor, nn, ops

from dragon_ms.config.model.variants import SummaryMemory
from dragon_ms.model.bdh.block import Site
from dragon_ms.model.bdh.row_ops import RowOps, joining
from dragon_ms.model.bdh.variants.windows import WindowedLayer
from dragon_ms.model.language_model import TokenMetadata
from dragon_ms.model.state import LayerState
from dragon_ms.ops.core.linear_scan import ChunkScan
from dragon_ms.ops.core.sequence import TokenFlags, counting

_MATCH_EPS = 1e-6
_LEAST_FACTOR = 1e-30  # its logarithm is finite


class Trigger(nn.Cell):
    """Finds where a sequence of tokens ends, also if it began in an earlier call, but not across a reset.

    The earlier tokens are kept as their ids plus 1, so that the empty state's 0 matches nothing.
    """

    def __init__(self, token_ids: Sequence[int]) -> None:
        super().__init__()
        self.codes = tuple(token + 1.0 for token in token_ids)
        self.rows, self.flags, self.prepend = RowOps("b__"), TokenFlags(), joining("b__", 2, 2)

    def construct(
        self, input_ids: Tensor, resets: Tensor, lengths: Tensor, earlier: tuple[Tensor, ...]
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Flags [B, T, 1], and the next `earlier`: one tensor [B, 1, tokens - 1], or none for a single token."""
        rows, kept, (batch, length) = self.rows, len(self.codes) - 1, input_ids.shape
        codes = rows.plus(rows.floats(input_ids.reshape(batch, 1, length)), 1.0)
        ends = rows.zeros_of(rows.plus(codes, -self.codes[kept]))
        if kept:
            documents = rows.running_sum(self.flags(resets, lengths)[1].reshape(batch, 1, length), 2)
            codes = self.prepend((earlier[0], codes))
            all_documents = self.prepend((rows.times(earlier[0], 0.0), documents))
            for i in range(kept):
                agrees = rows.zeros_of(rows.plus(rows.along(codes, 2, i, i + length), -self.codes[i]))
                ends = rows.multiply(ends, agrees)
            ends = rows.multiply(ends, rows.equal(rows.along(all_documents, 2, 0, length), documents))
            codes = rows.multiply(codes, rows.equal(all_documents, rows.largest(documents, 2)))
            offsets = counting(kept).reshape(1, kept, 1) - counting(kept + length).reshape(1, 1, -1)
            last = rows.zeros_of(rows.shift(rows.floats(lengths.reshape(batch, 1, 1)), offsets))
            earlier = (ops.stop_gradient(rows.sum(rows.multiply(last, codes), 2).reshape(batch, 1, kept)),)
        return ops.stop_gradient(ends.reshape(batch, length, 1)), earlier


class Writes(nn.Cell):
    """The summary before each slot, [B, S, D], and after the last. A write of strength w is

        m = m + w (decay m + scale mean - m)

    `kept` is 0 where a reset clears m first.
    """

    def __init__(self, summary: SummaryMemory) -> None:
        super().__init__()
        self.decay, self.scale = summary.state_decay, summary.state_update_scale
        self.rows, self.scan = RowOps("b__"), ChunkScan("_b_", 1)

    def construct(self, m: Tensor, means: Tensor, strength: Tensor, kept: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
        rows, (batch, count, width) = self.rows, means.shape
        factor = rows.multiply(kept, rows.plus(rows.times(strength, self.decay - 1), 1.0))
        log_decay = ops.stop_gradient(rows.log(rows.at_least(factor, _LEAST_FACTOR))).reshape(1, batch, count, 1)
        terms = rows.multiply(rows.times(strength, self.scale), means).reshape(1, batch, count, 1, width)
        before, last = self.scan(log_decay, terms, m.reshape(1, batch, 1, width))
        return before.reshape(means.shape), last.reshape(m.shape)


class SurprisedWrites(nn.Cell):
    """The same, with the strength times a gate on how far the mean is from m. That takes one slot after another."""

    def __init__(self, summary: SummaryMemory) -> None:
        super().__init__()
        self.decay, self.scale = summary.state_decay, summary.state_update_scale
        self.threshold, self.sharpness = summary.surprise_gate_threshold, summary.surprise_gate_sharpness
        self.rows, self.append = RowOps("b__"), joining("b__", 1, 2)

    def write(self, m: Tensor, mean: Tensor, strength: Tensor, is_first: Tensor) -> Tensor:
        rows = self.rows
        surprise = rows.mean(rows.abs(rows.subtract(mean, m)), 2)
        excess = rows.times(rows.relu(rows.plus(surprise, -self.threshold)), self.sharpness)
        gate = rows.divide(rows.add(excess, is_first), rows.plus(excess, 1.0))  # 1 for the first window
        change = rows.add(rows.times(m, self.decay - 1), rows.times(mean, self.scale))
        return rows.add(m, rows.multiply(rows.multiply(strength, gate), change))

    def construct(
        self, m: Tensor, means: Tensor, strength: Tensor, kept: Tensor, is_first: Tensor
    ) -> tuple[Tensor, Tensor]:
        rows, before = self.rows, m
        for k in range(means.shape[1]):
            before = self.append((before, m)) if k else m
            m = rows.multiply(m, rows.along(kept, 1, k, k + 1))
            if k + 1 < means.shape[1]:  # the last slot never closes
                mean, first = rows.along(means, 1, k, k + 1), rows.along(is_first, 1, k, k + 1)
                m = self.write(m, mean, rows.along(strength, 1, k, k + 1), first)
        return before, m


@SummaryMemory.built_by
class SummaryLayer(WindowedLayer):
    """Layer(u + scale m), where m is a running mean of the means of u over the windows that have closed."""

    def __init__(self, inner: nn.Cell, site: Site) -> None:
        settings, summary = site.settings, site.settings.summary_memory
        super().__init__(
            inner, summary.state(settings, settings.views(site.layer)), summary.chunk_tokens, settings.fast_steps
        )
        self.scale = summary.residual_scale
        self.writes = SurprisedWrites(summary) if summary.surprise_gate_threshold else Writes(summary)
        self.trigger = Trigger(summary.trigger) if summary.trigger else None

    def construct(
        self, u: Tensor, state: LayerState | None, tokens: TokenMetadata
    ) -> tuple[Tensor, LayerState | None, Tensor]:
        rows = self.rows
        summand, once = self.by_token(u, tokens)
        positions, resets, lengths = once["positions"], once["resets"], once["lengths"]
        state, own = self.split_state(state, lengths)
        slots = self.windows(positions, resets, lengths)
        closer, kept = slots["closer"], rows.one_minus(slots["cleared"])
        sums, carried_sum = self.sums(summand, own[1], slots)
        in_first = rows.zeros_of(rows.floats(rows.quotient(positions.reshape((*positions.shape, 1)), self.size)))
        strength, is_first = rows.sum(closer, 2), ops.stop_gradient(rows.product(closer, in_first))
        trigger_state: LayerState = ()
        if self.trigger is not None:
            ends, earlier = self.trigger(once["input_ids"], resets, lengths, own[3:])
            matches, carried_matches = self.sums(ends, own[2], slots)
            strength = rows.multiply(strength, rows.divide(matches, rows.plus(matches, _MATCH_EPS)))
            trigger_state = (carried_matches, *earlier)
        before, m = self.writes(own[0], rows.times(sums, 1 / self.size), ops.stop_gradient(strength), kept, is_first)
        z, state, density = self.inner(self.add_recalled(u, before, self.scale, slots), state, tokens)
        return z, self.joined_state(state, (m, carried_sum, *trigger_state)), density
