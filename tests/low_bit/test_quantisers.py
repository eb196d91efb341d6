"""Codes, scales and bytes."""

import numpy as np
import pytest

from dragon_ms.model.bdh.low_bit.formats import PackedWeight
from dragon_ms.ops.low_bit.formats import pack, round_away, unpack
from tests.low_bit.quantised_reference import quantised_weight

NORMAL = np.random.default_rng(0).standard_normal((3, 50, 333), np.float32)


def test_halves_round_away_from_zero():
    assert round_away(np.array([-2.5, -0.5, -0.4, 0.5, 1.5, 2.5])).tolist() == [-3, -1, 0, 1, 2, 3]


@pytest.mark.parametrize(
    ("bits", "codes", "packed"),
    [
        (8, [-127, -1, 0, 5], [0x81, 0xFF, 0, 5]),
        (2, [-1, 0, 1, 1, 0], [0b10_10_01_00, 0b01]),
        (1, [1, -1, -1, 1, 1, 1, -1, -1, 1], [0b0011_1001, 1]),
    ],
)
def test_packing_puts_the_lowest_bits_first(bits, codes, packed):
    assert pack(np.array(codes, np.int8), bits).tolist() == packed
    assert unpack(np.array(packed, np.uint8), bits, len(codes)).tolist() == codes


@pytest.mark.parametrize(("bits", "name"), [(8, "int8"), (2, "ternary158"), (1, "sign1")])
def test_a_packed_weight_is_the_quantised_weight(bits, name):
    weight = PackedWeight.of(NORMAL, bits)
    np.testing.assert_allclose(weight.scale * weight.codes(), quantised_weight(NORMAL.astype(float), name), atol=1e-6)


def test_the_shares_of_normal_weights_that_are_zeroed_and_clipped():
    assert np.mean(PackedWeight.of(NORMAL, 2).codes() == 0) == pytest.approx(0.575, abs=0.01)
    assert np.mean(np.abs(PackedWeight.of(NORMAL, 8).codes()) == 127) == pytest.approx(0.11, abs=0.01)


@pytest.mark.parametrize("bits", [8, 2, 1])
@pytest.mark.parametrize("master", [NORMAL, np.sign(NORMAL) + 0.1 * NORMAL, 0 * NORMAL], ids=["normal", "flat", "zero"])
def test_stand_in_master_weights_have_the_same_codes_and_scale(master, bits):
    weight = PackedWeight.of(master, bits)
    again = PackedWeight.of(weight.master(), bits)
    np.testing.assert_array_equal(again.packed, weight.packed)
    assert again.scale == pytest.approx(weight.scale, rel=3e-7)
