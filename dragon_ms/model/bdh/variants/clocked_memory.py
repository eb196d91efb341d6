import mindspore as ms
from mindspore import Tensor, nn, ops

from dragon_ms.config.model.variants import ClockedSlowMemory
from dragon_ms.model.bdh.block import Site
from dragon_ms.model.bdh.row_ops import joining
from dragon_ms.model.bdh.variants.windows import Slots, WindowedLayer
from dragon_ms.model.language_model import TokenMetadata, token_metadata
from dragon_ms.model.state import LayerState
from dragon_ms.ops.core.axes import over


@ClockedSlowMemory.built_by
class ClockedLayer(WindowedLayer):
    """
    output = u + scale h                              for each token
    h = Block(the window's mean of u), at position k  when window k closes
    """

    def __init__(self, block: nn.Cell, site: Site) -> None:
        settings, index = site.settings, site.layer
        clock = settings.clocked_slow_memory
        super().__init__(block, clock.state(settings, settings.views(index)), clock.chunk_tokens, settings.fast_steps)
        self.scale, self.prepend = clock.residual_scale, joining("b__", 1, 2)
        self.forget = nn.CellList([_RowScale(spec.axes) for spec in settings.block_state(index)])

    def at_closers(self, closer: Tensor, values: Tensor) -> Tensor:
        """[B, K, 1]: the integers `values` [B, T] at each window's closing token."""
        picked = self.rows.multiply(self.rows.cast(closer, ms.int32), values.reshape(values.shape[0], 1, -1))
        return self.rows.sum(picked, 2)

    def run_windows(
        self, means: Tensor, state: LayerState | None, slots: Slots, tokens: TokenMetadata
    ) -> tuple[Tensor, LayerState | None, Tensor]:
        """The block over the windows that close, which come first in each row. The others are its padding."""
        rows, (batch, count) = self.rows, (means.shape[0], means.shape[1] - 1)
        closer, cleared = rows.along(slots["closer"], 1, 0, count), rows.along(slots["cleared"], 1, 0, count)
        keys = tokens["dropout_keys"]
        windows = token_metadata(
            None,
            rows.quotient(self.at_closers(closer, tokens["positions"]), self.size).reshape(batch, count),
            rows.cast(cleared, ms.int32).reshape(batch, count),
            rows.cast(rows.sum(closer, (1, 2)), ms.int32).reshape(batch),
            None if keys is None else self.at_closers(closer, keys).reshape(batch, count),
        )
        return self.inner(rows.along(means, 1, 0, count), state, windows)

    def construct(
        self, u: Tensor, state: LayerState | None, tokens: TokenMetadata
    ) -> tuple[Tensor, LayerState | None, Tensor]:
        rows = self.rows
        summand, tokens = self.by_token(u, tokens)
        state, (hidden, carried_sum) = self.split_state(state, tokens["lengths"])
        slots = self.windows(tokens["positions"], tokens["resets"], tokens["lengths"])
        sums, carried_sum = self.sums(summand, carried_sum, slots)
        results, state, density = self.run_windows(rows.times(sums, 1 / self.size), state, slots, tokens)
        before = self.prepend((hidden, results))

        # A reset in the open window has not reached the block, so it is applied here.
        survives = rows.multiply(slots["is_open"], rows.one_minus(slots["cleared"]))
        if state is not None:
            state = tuple([self.forget[i](state[i], rows.sum(survives, 1)) for i in range(len(state))])
        own = (rows.transposed_product(survives, before), carried_sum)
        return self.add_recalled(u, before, self.scale, slots), self.joined_state(state, own), density


class _RowScale(nn.Cell):
    def __init__(self, axes: str) -> None:
        super().__init__()
        self.multiply, self.cast = over(ops.Mul(), axes, "b".ljust(len(axes), "_")), over(ops.Cast(), axes)

    def construct(self, tensor: Tensor, factors: Tensor) -> Tensor:
        factors = factors.reshape((-1,) + (1,) * (tensor.ndim - 1))
        return self.cast(self.multiply(self.cast(tensor, ms.float32), factors), tensor.dtype)
