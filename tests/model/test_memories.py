"""Every state-space memory in every form: its equations, the published mixers, causality and split invariance."""

import sys
from functools import cache
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from safetensors.numpy import load_file

from dragon_ms.config import parse_model_settings
from dragon_ms.verify.operators.state_space_checks import Draws
from tests.eager import eager_mode
from tests.model import memory_equations
from tests.model.memory_harness import MEMORIES, Harness, settings_of, shaken_weights
from tests.ops.state_space.runs import assert_close, seeds_for
from tests.tiers import sweep

TOLERANCE = 1e-4
every_memory = pytest.mark.parametrize("memory", MEMORIES)
both_forms = pytest.mark.parametrize("form", ["plain", "native"])
few_examples = hypothesis_settings(max_examples=3)


@pytest.fixture(scope="module", autouse=True)
def eager():
    with eager_mode():
        yield


@cache
def harness(memory, form):
    return Harness(settings_of(memory), shaken_weights(settings_of(memory)), form)


def draw_call(settings, length, seed=0, rows=2):
    """u, resets, lengths and a first state."""
    draw = Draws(length, rows=rows, seed=seed)
    state = [draw.positive(*spec.shape(rows)) for spec in settings.memory.state(settings)]
    return draw.normal(rows, length, settings.n_embd), *draw.flags(), *state


def assert_forms_follow_the_equations(settings, weights, call):
    """Each gradient is compared along a random direction, with an error measured against its norm."""
    exact = {name: value.astype(np.float64) for name, value in weights.items()}
    exact |= {place: value.astype(np.float64) for place, value in enumerate(call) if value.dtype.kind == "f"}

    def equations(values):
        arguments = [values.get(place, value) for place, value in enumerate(call)]
        return memory_equations.run(settings, {name: values[name] for name in weights}, *arguments)

    outputs, rng = [output.real for output in equations(exact)], np.random.default_rng(2)
    seeds, slopes = seeds_for(outputs), {}
    for name, value in exact.items():
        direction = rng.standard_normal(value.shape)
        moved = equations(exact | {name: value + 1e-30j * direction})
        slopes[name] = direction, sum((a.imag * seed).sum() for a, seed in zip(moved, seeds, strict=True)) * 1e30

    for form in ("plain", "native"):
        cell = Harness(settings, weights, form)
        assert_close(cell.outputs(*call), outputs, TOLERANCE)
        for (name, (direction, slope)), gradient in zip(slopes.items(), cell.gradients(seeds, *call), strict=True):
            allowed = TOLERANCE * max(np.linalg.norm(gradient), 1e-6)
            assert (gradient * direction).sum() == pytest.approx(slope, abs=allowed), (form, name)


@every_memory
@pytest.mark.parametrize("length", sweep([1, 63, 65, 500], 1, 65))
def test_output_state_and_all_gradients_follow_the_equations(memory, length):
    settings = settings_of(memory)
    call = draw_call(settings, length, seed=length, rows=1 if length == 500 else 3)
    assert_forms_follow_the_equations(settings, shaken_weights(settings), call)


@every_memory
def test_memories_that_never_forget_beside_those_that_forget_at_once(memory):
    settings = settings_of(memory)
    weights = shaken_weights(settings)
    if memory == "mamba3":  # its rates come from the data
        weights["mamba.in_proj"][:, -11:-7] *= 50
        weights["mamba.dt_bias"][:] = 0
    else:
        name, extremes = ("rwkv_time_decay", [30, -20, -100]) if memory == "rwkv8" else ("mamba.a_log", [-30, 7, 9])
        weights[name] = np.resize(np.float32([*extremes, 0]), weights[name].shape)
    assert_forms_follow_the_equations(settings, weights, draw_call(settings, 65))


@pytest.mark.parametrize(
    ("memory", "mamba"),
    [
        ("mamba1", {"d_conv": 1, "conv_bias": False, "expand": 1, "d_state": 1}),
        ("mamba2", {"norm_before_gate": False, "d_conv": 7, "norm_eps": 0.1, "chunk_size": 5}),
        ("mamba3", {"rope_fraction": 0.5, "ngroups": 1, "a_floor": 0.7, "norm_eps": 0.1, "chunk_size": 5}),
    ],
)
def test_other_settings(memory, mamba):
    settings = settings_of(memory, **mamba)
    assert_forms_follow_the_equations(settings, shaken_weights(settings), draw_call(settings, 12, rows=3))


@every_memory
@both_forms
@few_examples
@given(length=st.integers(2, 130), share=st.floats(0, 1, exclude_max=True), seed=st.integers(0, 999))
def test_later_tokens_and_other_rows_change_nothing(memory, form, length, share, seed):
    (u, *rest), kept = draw_call(settings_of(memory), length, seed), 1 + int(share * (length - 1))
    changed = -3 * u
    changed[0, :kept] = u[0, :kept]
    before, after = (harness(memory, form).outputs(values, *rest)[0][:, 0] for values in (u, changed))

    np.testing.assert_array_equal(after[:, :kept], before[:, :kept])
    assert (after[:, kept:] != before[:, kept:]).any()


@every_memory
@both_forms
@few_examples
@given(pieces=st.lists(st.integers(1, 70), min_size=2, max_size=3), seed=st.integers(0, 999))
@example(pieces=[1, 2, 30, 37], seed=0)
@example(pieces=[1] * 70, seed=0)
def test_pieces_give_the_output_and_state_of_one_call(memory, form, pieces, seed):
    u, resets, lengths, *state = call = draw_call(settings_of(memory), sum(pieces), seed, rows=3)
    cell, outputs = harness(memory, form), []
    for start, stop in pairwise(np.cumsum([0, *pieces]).tolist()):
        left = np.clip(lengths - start, 0, stop - start)
        a, *state = cell.outputs(u[:, start:stop], resets[:, start:stop], left, *state)
        outputs.append(a)
    assert_close([np.concatenate(outputs, axis=2), *state], cell.outputs(*call), 2e-5)


@every_memory
@both_forms
def test_a_packed_document_reads_as_if_alone(memory, form):
    u, resets, lengths, *state = draw_call(settings_of(memory), 70, rows=1)
    cell, borders = harness(memory, form), [0, 1, 2, 33, 70]
    resets[0, borders[:-1]] = 1
    packed = cell.outputs(u, resets, lengths, *state)[0]
    alone = [cell.outputs(u[:, a:b], 0 * resets[:, a:b], np.int32([b - a]))[0] for a, b in pairwise(borders)]
    assert_close([packed], [np.concatenate(alone, axis=2)])


@every_memory
def test_the_plain_graph_does_not_grow_with_the_length(memory):
    """A graph holds what an eager run calls. Padding adds a few operators at some lengths."""

    def calls(length):
        cell, call, events = harness(memory, "plain"), draw_call(settings_of(memory), length, rows=1), []
        sys.setprofile(lambda frame, event, argument: events.append(event))
        try:
            cell.outputs(*call)
        finally:
            sys.setprofile(None)
        return len(events)

    calls(130)  # the first call also sets things up
    assert calls(4096) < 1.1 * calls(130)


@both_forms
def test_mamba3_decay_inputs_give_three_rates_and_two_gradients(form):
    """One token that writes nothing, so each head's state only fades. The rate of the first is at its floor."""
    settings = settings_of("mamba3", expand=3, headdim=10, ngroups=1)
    weights, (u, *flags, rho, angle, last_k, last_v) = shaken_weights(settings), draw_call(settings, 1, rows=1)
    alpha = slice(2 * 30 + 2 * 6 + 3, 2 * 30 + 2 * 6 + 6)
    weights["mamba.in_proj"][:], weights["mamba.dt_bias"][:] = 0, np.log(np.e - 1)
    weights["mamba.in_proj"][0, alpha], u[..., 0] = [-20, 0, 5], 1
    cell, call = Harness(settings, weights, form), (u, *flags, np.ones_like(rho), angle, last_k, 0 * last_v)
    outputs = cell.outputs(*call)
    d_in_proj = cell.gradients([np.ones_like(output) for output in outputs], *call)[0]

    np.testing.assert_allclose(-np.log(outputs[1][0, :, 0, 0]), [1e-4, np.log(2), np.log1p(np.exp(5))], rtol=2e-3)
    assert (d_in_proj[0, alpha] != 0).tolist() == [False, True, True]


PUBLISHED_NAMES = {
    "in_proj": "in_proj.weight",
    "out_proj": "out_proj.weight",
    "x_proj": "x_proj.weight",
    "dt_proj_weight": "dt_proj.weight",
    "dt_proj_bias": "dt_proj.bias",
    "dt_bias": "dt_bias",
    "conv_weight": "conv1d.weight",
    "conv_bias": "conv1d.bias",
    "norm_weight": "norm.weight",
    "a_log": "A_log",
    "d_skip": "D",
}


@both_forms
@pytest.mark.parametrize(
    ("memory", "mamba"), [("mamba1", {"dt_rank": 2}), ("mamba2", {"headdim": 16, "norm_before_gate": False})]
)
def test_the_mixers_of_transformers(memory, mamba, form):
    golden = load_file(Path(__file__).parents[1] / "golden" / f"{memory}_mixer.safetensors")
    settings = parse_model_settings({**MEMORIES[memory], "n_embd": 32, "mamba": {"d_state": 8, **mamba}})

    def translated(kind):
        arrays = {ours: golden.pop(f"{kind}.{theirs}", None) for ours, theirs in PUBLISHED_NAMES.items()}
        arrays = {name: array.squeeze() for name, array in arrays.items() if array is not None}
        return {f"mamba.{name}": (array.T if "proj" in name else array).copy() for name, array in arrays.items()}

    cell, expected = Harness(settings, translated("param"), form), translated("grad").values()
    call = golden.pop("input"), np.zeros((2, 70), np.int32), np.int32([70, 70])
    assert_close(cell.outputs(*call), [golden.pop("output")[None]], 1e-4)
    assert_close(cell.gradients([golden.pop("grad_output")[None]], *call), [*expected, golden.pop("grad.input")], 1e-4)
    assert not golden
