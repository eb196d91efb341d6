"""Inputs for the operators that have Triton kernels, with what their float64 references make of them."""

from __future__ import annotations

import functools
import importlib
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from dragon_ms.ops.backends.ascend.runner import Array, Runner
from dragon_ms.ops.backends.ascend.values import Values
from dragon_ms.ops.bdh.encode import EncodeSpec
from dragon_ms.ops.bdh.gate_decode import GateDecodeSpec
from dragon_ms.ops.bdh.linear_attention import LinearAttentionSpec
from dragon_ms.ops.core import dropout
from dragon_ms.ops.core.reference import relative_error
from dragon_ms.ops.core.spec import OperatorSpec
from dragon_ms.ops.ssm.decayed_attention import DecayedAttentionSpec
from dragon_ms.ops.ssm.selective_scan import SelectiveScanSpec


@dataclass(frozen=True)
class Case:
    spec: Any
    inputs: dict[str, Array]  # as the operator's forms take them
    slopes: dict[str, Array]  # the gradients of its outputs
    differentiable: tuple[str, ...]
    constants: tuple[Array, ...] = ()  # what the Triton form adds to the inputs

    def _module(self, name: str) -> Any:
        return importlib.import_module(f"{type(self.spec).__module__}.{name}")

    def named(self, outputs: Any, gradients: Any) -> dict[str, Array]:
        names = [*self.slopes, *(f"d_{name}" for name in self.differentiable)]
        results = dict(zip(names, (*outputs, *gradients), strict=True))
        if isinstance(self.inputs.get("x"), np.ndarray):  # a form is free where x is zero
            results["d_x"] = results["d_x"] * (self.inputs["x"] > 0)
        return {name: value for name, value in results.items() if value is not None}

    def run(self, runner: Runner) -> dict[str, Array]:
        """Outputs and gradients, from the kernels."""
        kernels, inputs = self._module("triton_kernels"), (*self.inputs.values(), *self.constants)
        outputs = kernels.forward(runner, self.spec, *inputs)
        if isinstance(self.spec, EncodeSpec):
            inputs, outputs = inputs + outputs, outputs * 2
        return self.named(outputs, kernels.backward(runner, self.spec, *inputs, *self.slopes.values()))

    @functools.cached_property
    def expected(self) -> dict[str, Array]:
        """Outputs and gradients, from the reference."""
        spec, reference = self.spec, self._module("reference")
        inputs, slopes = ([_double(array) for array in given.values()] for given in (self.inputs, self.slopes))
        if isinstance(spec, EncodeSpec):
            return self.named([reference.forward(spec, *inputs)] * 2, reference.backward(spec, *inputs, sum(slopes)))
        if isinstance(spec, GateDecodeSpec):
            return self.named([reference.forward(spec, *inputs)], reference.backward(spec, *inputs, *slopes))
        if inputs[-1] is not None:
            return self.named(reference.forward(spec, *inputs), reference.backward(spec, *inputs, *slopes))
        inputs[-1] = slopes[-1] = np.zeros((len(inputs[1]), spec.heads, spec.features, spec.width))
        (a, _), (d_x, d_u, _) = reference.forward(spec, *inputs), reference.backward(spec, *inputs, *slopes)
        return self.named((a, None), (d_x, d_u, None))


def _double(array: Array) -> Array:
    return array if array is None or array.dtype == np.int32 else array.astype(np.float64)


def worst_error(results: dict[str, Array], expected: dict[str, Array]) -> tuple[float, str]:
    """The largest difference over its tensor's largest expected value, and that tensor. NaN counts as infinite."""
    return max(
        (relative_error(results[name].astype(wanted.dtype).reshape(wanted.shape), wanted), name)
        for name, wanted in expected.items()
    )


@functools.singledispatch
def make_case(spec: OperatorSpec, values: Values, rows: int, length: int, carried: bool) -> Case:
    raise TypeError(f"{spec.operator} has no Triton kernels")


@make_case.register
def _(spec: EncodeSpec, values: Values, rows: int, length: int, carried: bool) -> Case:
    inputs = {
        "u": values.factor(rows, length, spec.width),
        "encoder": values.factor(spec.heads, spec.width, spec.neurons),
    }
    slopes = {name: values.normal(spec.heads, rows, length, spec.neurons) for name in ("x", "x_for_gate")}
    return Case(spec, inputs, slopes, ("u", "encoder"))


@make_case.register
def _(spec: GateDecodeSpec, values: Values, rows: int, length: int, carried: bool) -> Case:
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


@make_case.register
def _(spec: LinearAttentionSpec, values: Values, rows: int, length: int, carried: bool) -> Case:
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
    log_decay = values.make((heads,), "float32", lambda _: spec.log_decay)
    return Case(spec, inputs, slopes, ("x", "u", "state"), (log_decay,))


@make_case.register
def _(spec: DecayedAttentionSpec, values: Values, rows: int, length: int, carried: bool) -> Case:
    heads, keys, width = spec.heads, spec.key_width, spec.value_width
    resets, lengths = values.flags(rows, length)
    inputs = {
        "q": values.normal(heads, rows, length, keys, scale=0.25),
        "k": values.normal(heads, rows, length, keys, scale=0.25),
        "v": values.normal(1 if spec.by_key else heads, rows, length, width),
        "log_decay": values.log_decays(*((heads, 1, 1, keys) if spec.by_key else (heads, rows, length, 1))),
        "resets": resets,
        "lengths": lengths,
        "state": values.exact(rows, heads, keys, width),
    }
    slopes = {"o": values.exact(heads, rows, length, width), "state": values.exact(rows, heads, keys, width)}
    return Case(spec, inputs, slopes, ("q", "k", "v", "log_decay", "state"))


@make_case.register
def _(spec: SelectiveScanSpec, values: Values, rows: int, length: int, carried: bool) -> Case:
    channels, size = spec.channels, spec.state_size
    resets, lengths = values.flags(rows, length)
    inputs = {
        "v": values.normal(rows, length, channels),
        "delta": values.normal(rows, length, channels),
        "b": values.normal(rows, length, size),
        "c": values.normal(rows, length, size),
        "rate": values.make((channels, size), "float32", lambda count: -1.0 - np.arange(count) % size),
        "delta_bias": values.make((channels,), "float32", lambda count: np.linspace(-8, 1, count)),
        "skip": values.exact(channels),
        "resets": resets,
        "lengths": lengths,
        "state": values.exact(rows, channels, size),
    }
    slopes = {"o": values.exact(rows, length, channels), "state": values.exact(rows, channels, size)}
    return Case(spec, inputs, slopes, ("v", "delta", "b", "c", "rate", "delta_bias", "skip", "state"))
