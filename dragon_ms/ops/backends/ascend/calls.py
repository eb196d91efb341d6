"""The size of a call to an operator, and the calls that one rank of a job makes."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from dragon_ms.ops.backends.ascend.cases import Case, make_case
from dragon_ms.ops.backends.ascend.runner import Launch, Tracer, Unsupported, Variant
from dragon_ms.ops.backends.ascend.values import Shapes, Values
from dragon_ms.ops.bdh.encode import EncodeSpec
from dragon_ms.ops.bdh.gate_decode import GateDecodeSpec
from dragon_ms.ops.bdh.linear_attention import LinearAttentionSpec
from dragon_ms.ops.ssm.decayed_attention import DecayedAttentionSpec

TWO_CHUNKS = 530  # tokens: the longest chunk and a ragged tail


@dataclass(frozen=True)
class Call:
    spec: Any
    rows: int
    length: int
    carried: bool = True  # whether linear attention takes and returns a state; the other memories always do

    def __str__(self) -> str:
        spec = self.spec
        if isinstance(spec, DecayedAttentionSpec):
            sizes = f"{spec.heads} x {spec.key_width} x {spec.value_width}, by {'key' if spec.by_key else 'token'}"
        elif hasattr(spec, "neurons"):
            sizes = f"{spec.heads} x {spec.neurons} x {spec.width}"
        else:
            sizes = f"{spec.channels} x {spec.state_size}"
        traits = [name for name in ("threshold", "dropout", "shared_read") if getattr(spec, name, 0)]
        if isinstance(spec, LinearAttentionSpec):
            flags = {spec.rotation: spec.rotation != "none", "decay": any(spec.log_decay), "state": self.carried}
            traits = [name for name, applies in flags.items() if applies]
        return ", ".join([sizes, *traits, f"{self.rows} x {self.length} tokens"])

    def case(self, coarse: bool = False) -> Case:
        return make_case(self.spec, Values(self.spec.compute_dtype, coarse), self.rows, self.length, self.carried)

    def launches(self) -> list[Launch]:
        """Those of the forward and the backward pass, without any values. Raises Unsupported."""
        tracer = Tracer()
        make_case(self.spec, Shapes(self.spec.compute_dtype), self.rows, self.length, self.carried).run(tracer)
        return tracer.launches

    def variants(self) -> set[Variant]:
        return set(map(Variant.of, self.launches()))

    def unsupported(self) -> str | None:
        try:
            self.launches()
        except Unsupported as reason:
            return str(reason)
        return None

    def companions(self) -> list[Call]:
        """A call with resets and padding, and enough others to reach each kernel that evaluation or decoding runs."""
        spec = replace(self.spec, dropout=0.0) if isinstance(self.spec, GateDecodeSpec) else self.spec
        calls = [Call(spec, 3, min(self.length + 1, TWO_CHUNKS))]
        for call in Call(spec, 2, 37, carried=False), Call(spec, 2, TWO_CHUNKS, carried=False):
            if call.variants().difference(self.variants(), *(other.variants() for other in calls)):
                calls.append(call)
        return calls


@dataclass(frozen=True)
class Piece:
    """What one rank's model is given at a time. The default stands for a prompt."""

    rows: int = 1
    length: int = 1024
    carried: bool = True
    head_parts: int = 1
    neuron_parts: int = 1

    def call(self, spec: Any) -> Call:
        """The call to the kernels behind `spec`, on this rank's heads and neurons."""
        spec = getattr(spec, "core", spec)
        if isinstance(spec, EncodeSpec | GateDecodeSpec | LinearAttentionSpec):
            spec = replace(spec, heads=spec.heads // self.head_parts, neurons=spec.neurons // self.neuron_parts)
        if isinstance(spec, LinearAttentionSpec):
            spec = replace(spec, log_decay=spec.log_decay[: spec.heads])
        if isinstance(spec, DecayedAttentionSpec) and spec.by_key:
            spec = replace(spec, heads=spec.heads // self.head_parts, key_width=spec.key_width // self.neuron_parts)
        return Call(spec, self.rows, self.length, self.carried)
