"""Checks of the operators of RWKV8 and the Mamba mixers, on ragged sizes, resets, padding and a first state."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from mindspore import Tensor, nn, ops

from dragon_ms.ops.backends import Backend
from dragon_ms.ops.bdh.encode import EncodeSpec
from dragon_ms.ops.core.reference import Array
from dragon_ms.ops.core.spec import OperatorSpec
from dragon_ms.ops.ssm.causal_conv import CausalConvSpec
from dragon_ms.ops.ssm.decayed_attention import DecayedAttentionSpec
from dragon_ms.ops.ssm.gated_norm import GatedNormSpec
from dragon_ms.ops.ssm.normalized_attention import NormalizedAttentionSpec
from dragon_ms.ops.ssm.running_rotation import RunningRotationSpec
from dragon_ms.ops.ssm.selective_scan import SelectiveScanSpec
from dragon_ms.ops.ssm.state_space_dual import StateSpaceDualSpec
from dragon_ms.verify.operators.check import Check

Decay = float | Literal["gentle", "mixed"]
EXTREME_LOG_DECAYS = (0.0, -0.01, -1.0, -20.0, -100.0)


@dataclass
class Draws:
    """Random operands for `rows` rows of `length` tokens. A number for `decay` is every log-decay."""

    length: int
    decay: Decay = "gentle"
    rows: int = 3
    seed: int = 0

    def __post_init__(self) -> None:
        self.rng = np.random.default_rng(self.seed)

    def normal(self, *shape: int) -> Array:
        return self.rng.standard_normal(shape, np.float32)

    def positive(self, *shape: int) -> Array:
        return self.rng.uniform(0.1, 1, shape).astype(np.float32)

    def log_decay(self, *shape: int) -> Array:
        if self.decay == "gentle":
            return -self.rng.uniform(0, 0.1, shape).astype(np.float32)
        return self.rng.choice(EXTREME_LOG_DECAYS if self.decay == "mixed" else [self.decay], shape).astype(np.float32)

    def flags(self) -> tuple[Array, Array]:
        """The first row is one whole document. The others have a few resets each, and any length from 0."""
        resets = self.rng.random((self.rows, self.length)) < min(0.3, 3 / self.length)
        lengths = self.rng.integers(0, self.length + 1, self.rows)
        resets[0], lengths[0] = False, self.length
        return resets.astype(np.int32), lengths.astype(np.int32)


def decayed_attention(spec: DecayedAttentionSpec, draw: Draws) -> tuple[Array, ...]:
    heads, keys, values, tokens = spec.heads, spec.key_width, spec.value_width, (draw.rows, draw.length)
    q, k = draw.normal(2, heads, *tokens, keys)
    v = draw.normal(1 if spec.by_key else heads, *tokens, values)
    log_decay = draw.log_decay(heads, 1, 1, keys) if spec.by_key else draw.log_decay(heads, *tokens, 1)
    return q, k, v, log_decay, *draw.flags(), draw.normal(draw.rows, heads, keys, values)


def normalized_attention(spec: NormalizedAttentionSpec, draw: Draws) -> tuple[Array, ...]:
    heads, neurons, tokens = spec.heads, spec.neurons, (draw.rows, draw.length)
    x = draw.positive(heads, *tokens, neurons) * (draw.normal(heads, *tokens, neurons) > 0)
    state = draw.normal(draw.rows, heads, neurons, spec.width), draw.positive(draw.rows, heads, neurons)
    return x, draw.normal(*tokens, spec.width), draw.log_decay(heads, neurons), *draw.flags(), *state


def state_space_dual(spec: StateSpaceDualSpec, draw: Draws) -> tuple[Array, ...]:
    heads, tokens = spec.heads, (draw.rows, draw.length)
    q, k = draw.normal(2, *tokens, spec.groups, spec.state_size)
    gates = draw.log_decay(*tokens, heads), *draw.positive(2, *tokens, heads), draw.normal(heads)
    state = draw.normal(draw.rows, heads, spec.head_width, spec.state_size)
    return q, k, draw.normal(*tokens, heads, spec.head_width), *gates, *draw.flags(), state


def selective_scan(spec: SelectiveScanSpec, draw: Draws) -> tuple[Array, ...]:
    channels, size, tokens = spec.channels, spec.state_size, (draw.rows, draw.length)
    inputs = *draw.normal(2, *tokens, channels), *draw.normal(2, *tokens, size)
    weights = draw.log_decay(channels, size), *draw.normal(2, channels)
    return *inputs, *weights, *draw.flags(), draw.normal(draw.rows, channels, size)


def causal_conv(spec: CausalConvSpec, draw: Draws) -> tuple[Array, ...]:
    channels = sum(spec.widths)
    inputs = draw.normal(draw.rows, draw.length, channels), draw.normal(channels, spec.taps), draw.normal(channels)
    return *inputs, *draw.flags(), draw.normal(draw.rows, channels, spec.taps)


def running_rotation(spec: RunningRotationSpec, draw: Draws, heads: int = 3) -> tuple[Array, ...]:
    tokens = (draw.rows, draw.length, heads)
    inputs = *draw.normal(2, *tokens, spec.state_size), draw.normal(*tokens, spec.angles)
    return *inputs, *draw.flags(), 6 * draw.positive(draw.rows, heads, spec.angles)


def gated_norm(spec: GatedNormSpec, draw: Draws) -> tuple[Array, ...]:
    channels = 21 * spec.groups
    return *(3 * draw.normal(2, draw.rows, draw.length, channels)), draw.normal(channels)


def arguments(spec: OperatorSpec, draw: Draws) -> tuple[Array, ...]:
    """The operator's arguments, in order."""
    return _MAKERS[spec.operator](spec, draw)


_MAKERS: dict[str, Callable[..., tuple[Array, ...]]] = {
    make.__name__: make
    for make in (
        decayed_attention,
        normalized_attention,
        state_space_dual,
        selective_scan,
        causal_conv,
        running_rotation,
        gated_norm,
    )
}

SPECS: dict[str, OperatorSpec] = {
    "decay by token": DecayedAttentionSpec(heads=2, key_width=5, value_width=7, by_key=False),
    "decay by key": DecayedAttentionSpec(heads=2, key_width=5, value_width=7, by_key=True),
    "RWKV8": NormalizedAttentionSpec(heads=2, width=37, neurons=19),
    "Mamba-2 and 3": StateSpaceDualSpec(heads=4, groups=2, head_width=21, state_size=6),
    "Mamba-1": SelectiveScanSpec(channels=21, state_size=5),
    "convolution": CausalConvSpec(widths=(21, 3, 3), taps=4),
    "linear convolution": CausalConvSpec(widths=(21,), taps=3, linear=True),
    "rotation": RunningRotationSpec(state_size=7, angles=3),
    "gate": GatedNormSpec(),
    "norm, gate": GatedNormSpec(norm="before"),
    "gate, norm": GatedNormSpec(norm="after", groups=2),
}


class BehindEncode(nn.Cell):
    """Hands an operator x in the backend's format, through an encoder that only picks each head's columns."""

    def __init__(self, backend: Backend, spec: NormalizedAttentionSpec) -> None:
        super().__init__()
        total = spec.heads * spec.neurons
        self.encode = backend.build(EncodeSpec(heads=spec.heads, width=total, neurons=spec.neurons))
        self.picks = Tensor(np.eye(total, dtype=np.float32).reshape(total, spec.heads, -1).swapaxes(0, 1).copy())
        self.attend = backend.build(spec)

    def construct(self, x: Tensor, *rest: Tensor) -> Any:
        columns = ops.transpose(x, (1, 2, 0, 3)).reshape(x.shape[1], x.shape[2], -1)
        return self.attend(self.encode(columns, self.picks)[0], *rest)


class FiringCheck(Check):
    spec: NormalizedAttentionSpec

    def cell(self, backend: Backend) -> nn.Cell:
        return BehindEncode(backend, self.spec)

    def backward(self, *arguments_and_d_outputs: Array) -> Any:
        d_x, *others = super().backward(*arguments_and_d_outputs)
        return d_x * (arguments_and_d_outputs[0] > 0), *others


def check_of(name: str, spec: OperatorSpec, arguments: tuple[Array, ...]) -> Check:
    kind = FiringCheck if isinstance(spec, NormalizedAttentionSpec) else Check
    return kind(name, spec, arguments)


def checks() -> list[Check]:
    """The core has no check of its own: those of RWKV8 and of Mamba-2 and 3 run through it."""
    specs = {name: spec for name, spec in SPECS.items() if spec.operator != "decayed_attention"}
    return [check_of(name, spec, arguments(spec, Draws(150, "mixed"))) for name, spec in specs.items()]
