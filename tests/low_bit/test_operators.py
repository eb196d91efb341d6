"""The low-bit operators' outputs and straight-through gradients against their references."""

from dataclasses import replace

import numpy as np
import pytest
from mindspore import Tensor

from dragon_ms import runtime
from dragon_ms.ops.backends import new_backend
from dragon_ms.ops.low_bit import LowBitScaleSpec
from dragon_ms.ops.low_bit.formats import Formats, weight_scale
from dragon_ms.verify.operators import selftest
from dragon_ms.verify.operators.low_bit_checks import INTEGER_INT8, INTEGER_TERNARY, check, checks

UNSIGNED_INT8 = Formats(8, 255, integer=True)


def saving(*bits):
    formats = INTEGER_INT8, INTEGER_TERNARY, replace(INTEGER_TERNARY, output_levels=0)
    return tuple(replace(each, saved_bits=count) for each, count in zip(formats, bits, strict=True))


def assert_passes(case, form):
    runtime.configure()
    result = selftest.run_check(case, fused_kernels=form == "native")
    assert result.implementation == form
    assert result.passed, result[2:]


@pytest.mark.parametrize("form", ["plain", "native"])
@pytest.mark.parametrize("case", checks(), ids=lambda case: case.name)
def test_form_matches_reference(case, form):
    assert_passes(case, form)


@pytest.mark.parametrize(
    ("formats", "width"),
    [
        pytest.param(saving(8, 8, 8), 21, id="saved as int8"),
        pytest.param(saving(4, 8, 4), 21, id="saved as int4"),
        pytest.param((Formats(saved_bits=16), Formats(), Formats(2, saved_bits=16)), 21, id="saved as fp16"),
        pytest.param((Formats(1, 127, integer=True), Formats(), UNSIGNED_INT8), 530, id="more than a 16-bit sum holds"),
    ],
)
def test_the_backward_pass_reads_the_saved_inputs(formats, width, eager):
    case = check("", formats, width=width)
    output_error, gradient_error = case.errors(new_backend(True))
    assert output_error <= 2e-5
    # Float32 and float64 can round a value to different halves, 2^-11 apart.
    assert gradient_error <= (2**-11 if formats[0].saved_bits == 16 else 2e-5)


def test_integers_and_floats_give_the_same_bits(eager):
    outputs = []
    for integer in (True, False):
        case = check("", tuple(replace(each, integer=integer) for each in saving(32, 32, 32)))
        outputs.append([output.asnumpy() for output in case.cell(new_backend(True))(*map(Tensor, case.arguments))])
    np.testing.assert_equal(*outputs)


@pytest.mark.parametrize("fused", [True, False])
def test_a_scale_has_the_bits_of_the_exports(fused, eager):
    weight = np.random.default_rng(0).standard_normal((2, 40, 3000), np.float32)
    measure = new_backend(fused).build(LowBitScaleSpec(axes="hdn", shape=weight.shape, bits=8))
    np.testing.assert_array_equal(measure(Tensor(weight)).asnumpy(), weight_scale(weight, 8))
    assert measure(Tensor(0 * weight)).asnumpy() == np.float32(1e-8)


def test_integer_codes_do_not_hide_a_nan(eager):
    case = checks()[0]
    u, *others = case.arguments
    u = u.copy()
    u[1, 3, 2] = np.nan
    _, update = case.cell(new_backend(True))(*map(Tensor, (u, *others)))
    assert np.argwhere(np.isnan(update.asnumpy()).any(2)).tolist() == [[1, 3]]
