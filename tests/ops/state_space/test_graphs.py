"""What only compiled graphs show. The other tests of these operators run eagerly."""

import pytest

from dragon_ms import runtime
from dragon_ms.verify.operators import selftest, state_space_checks


@pytest.mark.exhaustive  # in CI, tests/native/test_other_builds.py runs the whole self-test
@pytest.mark.parametrize("check", state_space_checks.checks(), ids=lambda check: check.name)
def test_a_compiled_cpp_form_matches_its_reference(check):
    runtime.configure()
    result = selftest.run_check(check, fused_kernels=True)
    assert result.implementation == "native"
    assert result.passed, result[2:]
