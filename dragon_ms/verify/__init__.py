"""Checks of the operators against their references, for `dragon selftest` and the tests. Jobs never import them."""
