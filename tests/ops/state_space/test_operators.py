"""Each form of each state-space operator against its float64 reference, and the references against differences."""

import numpy as np
import pytest

from dragon_ms.errors import DragonError
from dragon_ms.native.call import BoundCall
from dragon_ms.ops.ssm.decayed_attention import DecayedAttentionSpec
from dragon_ms.ops.ssm.normalized_attention import NormalizedAttentionSpec
from dragon_ms.ops.ssm.selective_scan import SelectiveScanSpec
from dragon_ms.ops.ssm.state_space_dual import StateSpaceDualSpec
from dragon_ms.verify.operators.check import as_tuple, widened
from dragon_ms.verify.operators.state_space_checks import SPECS, Draws, arguments, check_of
from tests.eager import eager_mode
from tests.ops.state_space.runs import assert_close, runner, seeds_for
from tests.tiers import sweep

FORMS = [
    pytest.param(spec, form, id=f"{name}-{form}")
    for name, spec in SPECS.items()
    for form in ("plain", "native")
    if form == "plain" or not isinstance(spec, DecayedAttentionSpec)
]
DECAYING = (DecayedAttentionSpec, NormalizedAttentionSpec, StateSpaceDualSpec, SelectiveScanSpec)


@pytest.fixture(autouse=True)
def eager():
    with eager_mode():
        yield


def assert_matches_reference(spec, form, draws):
    given = arguments(spec, draws)
    check, ours = check_of("", spec, given), runner(spec, form)
    outputs = as_tuple(check.forward(*widened(given)))
    seeds = seeds_for(outputs)
    assert_close(ours.forward(given), outputs)
    assert_close(ours.backward(given, seeds), check.backward(*widened((*given, *seeds))))


@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
def test_the_reference_gradients_are_the_derivatives(spec):
    reference, given = runner(spec, "reference"), widened(arguments(spec, Draws(9)))
    seeds, rng, step = seeds_for(reference.forward(given)), np.random.default_rng(2), 1e-6
    places = [place for place, array in enumerate(given) if array.dtype.kind == "f"]

    def loss(place, change):
        outputs = reference.forward([array + change if i == place else array for i, array in enumerate(given)])
        return sum((output * seed).sum() for output, seed in zip(outputs, seeds, strict=True))

    for place, gradient in zip(places, reference.backward(given, seeds), strict=True):
        direction = rng.standard_normal(gradient.shape) * (given[place] != 0)
        slope = (loss(place, step * direction) - loss(place, -step * direction)) / (2 * step)
        assert (gradient * direction).sum() == pytest.approx(slope, rel=1e-6, abs=1e-6), place


@pytest.mark.parametrize("length", sweep([1, 63, 65, 500], 1, 65))
@pytest.mark.parametrize(("spec", "form"), FORMS)
def test_outputs_states_and_gradients_at_awkward_lengths(spec, form, length):
    assert_matches_reference(spec, form, Draws(length, seed=length))


@pytest.mark.parametrize("log_decay", sweep([0.0, -20.0, -100.0, "mixed"], "mixed"))
@pytest.mark.parametrize(("spec", "form"), [case for case in FORMS if isinstance(case.values[0], DECAYING)])
def test_65_tokens_at_extreme_decay(spec, form, log_decay):
    assert_matches_reference(spec, form, Draws(65, log_decay))


@pytest.mark.parametrize(
    "spec",
    [
        NormalizedAttentionSpec(heads=1, width=8, neurons=330),
        StateSpaceDualSpec(heads=3, groups=3, head_width=70, state_size=70),
        SelectiveScanSpec(channels=140, state_size=17),
    ],
    ids=lambda spec: spec.operator,
)
def test_sizes_that_the_cpp_forms_cut_into_several_blocks(spec):
    assert_matches_reference(spec, "native", Draws(70, "mixed", rows=2))


@pytest.mark.parametrize("length", [-1, 10])
def test_a_cpp_form_refuses_a_length_outside_its_tokens(length):
    *inputs, lengths, state = (np.ascontiguousarray(array) for array in arguments(SPECS["Mamba-1"], Draws(9)))
    lengths[1] = length
    with pytest.raises(DragonError, match="lengths must lie between 0 and the number of tokens"):
        BoundCall("selective_scan", *inputs, lengths, state, inputs[0].copy(), state.copy())()


@pytest.mark.parametrize("chunk_size", [1, 7, 256])
def test_the_chunk_size_changes_no_result(chunk_size):
    spec = StateSpaceDualSpec(heads=2, groups=1, head_width=3, state_size=4, chunk_size=chunk_size)
    assert_matches_reference(spec, "plain", Draws(70))


@pytest.mark.parametrize("form", ["reference", "plain", "native"])
def test_a_group_without_keys_silences_only_its_own_heads(form):
    spec = StateSpaceDualSpec(heads=4, groups=2, head_width=3, state_size=4)
    q, k, *gates, skip, resets, lengths, state = arguments(spec, Draws(70, rows=1))
    rest = (*gates, 0 * skip, resets, lengths, 0 * state)
    whole = runner(spec, form).forward((q, k, *rest))[0]
    k[:, :, 1] = 0
    silenced = runner(spec, form).forward((q, k, *rest))[0]

    np.testing.assert_array_equal(silenced[:, :, :2], whole[:, :, :2])
    assert whole.all()
    assert not silenced[:, :, 2:].any()


@pytest.mark.parametrize("form", ["plain", "native"])
def test_angles_stay_accurate_over_a_long_document(form):
    """Every token turns the same way, by 40,000 radians in all, where float32 has a spacing of 0.004."""
    spec = SPECS["rotation"]
    q, k, advance, *rest = arguments(spec, Draws(20_000, rows=1))
    given = (q, k, 2 + advance / 10, *rest)
    assert_close(runner(spec, form).forward(given)[:2], runner(spec, "reference").forward(given)[:2], 2e-3)
