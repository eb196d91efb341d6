"""Which `make` target runs a case. CI keeps one case of each kind, and `make test-all` runs the rest of a sweep."""

import pytest

exhaustive = pytest.mark.exhaustive


def slow(*values, **options):
    return pytest.param(*values, marks=pytest.mark.slow, **options)


def rare(*values, **options):
    return pytest.param(*values, marks=exhaustive, **options)


def sweep(values, *kept):
    """All `values` as cases. Those that are `kept` stay in their test's tier, and the others are exhaustive."""
    assert all(value in values for value in kept), f"{kept} are not all among {list(values)}"
    return [value if value in kept else rare(value) for value in values]
