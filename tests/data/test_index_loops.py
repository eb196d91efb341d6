import itertools

import numpy as np
import pytest

from dragon_ms.data import native_loops as native_loops
from dragon_ms.data.megatron.packed import Packing, build_index
from dragon_ms.data.samples import SampleRules

needs_native = pytest.mark.skipif(native_loops.load_library() is None, reason="the native library is not built")


@needs_native
@pytest.mark.parametrize("seed", [0, 1234, 2**32 - 1])
def test_the_native_shuffle_is_numpys(seed):
    shuffler, numpy_state = native_loops.Shuffler(seed), np.random.RandomState(seed)
    for count in (0, 1, 2, 64, 65, 66, 1025, 100_000):
        values = np.arange(count, dtype=np.uint32)
        shuffler.shuffle(values)
        assert np.array_equal(values, numpy_state.permutation(count))


@needs_native
@pytest.mark.parametrize("weights", [[1], [3, 7], [1, 1, 1], [1, 2, 3, 4], [0.001, 0.3, 0.1, 0.599]])
def test_the_native_blend_breaks_ties_as_its_twin(weights, forget_native):
    shares = np.array(weights) / sum(weights)
    limits = np.ceil(5000 * shares).astype(int)
    native = native_loops.blend(shares, limits, limits.sum())
    forget_native()
    assert np.array_equal(native, native_loops.blend(shares, limits, limits.sum()))
    assert np.bincount(native[0]).tolist() == limits.tolist()


@needs_native
@pytest.mark.parametrize("switches", list(itertools.product([False, True], repeat=3)))
def test_the_native_columns_are_their_twins(switches, forget_native):
    rng = np.random.default_rng(0)
    cases = [
        (SampleRules(time, 4, 2, -1, *switches), rng.integers(-1, 4, (20, time + 1), np.int32)) for time in (1, 2, 67)
    ]
    native = [rules.batch(tokens) for rules, tokens in cases]
    forget_native()
    np.testing.assert_equal(native, [rules.batch(tokens) for rules, tokens in cases])


def test_sample_starts_are_right_across_the_blocks_they_are_found_in(monkeypatch):
    monkeypatch.setattr("dragon_ms.data.megatron.packed._PLACES_AT_ONCE", 7)
    lengths = np.random.default_rng(0).integers(20, size=50, dtype=np.int32)
    index = build_index(lengths, Packing(5, 45, int(lengths[5:45].sum()), seq_length=16, wanted=100, seed=0))
    first_tokens = np.cumsum(lengths[index["order"]]) - lengths[index["order"]]
    places, offsets = index["starts"].T
    assert (first_tokens[places] + offsets).tolist() == list(range(0, 16 * len(places), 16))
    assert (offsets < lengths[index["order"][places]]).all()
