"""What the contracts in pyproject.toml cannot see: they leave out the imports of a package's own `__init__.py`."""

from graphlib import CycleError, TopologicalSorter

import grimp
import pytest


def test_no_files_import_each_other_in_a_cycle():
    """Imports inside functions count, and so do those for annotations."""
    graph = grimp.build_graph("dragon_ms", cache_dir=None)
    modules = graph.modules - {"dragon_ms"}  # it imports the Python API's names when they are first used
    importers = {module: graph.find_modules_that_directly_import(module) - {module} for module in modules}
    try:
        TopologicalSorter(importers).prepare()
    except CycleError as error:
        pytest.fail(" -> ".join(error.args[1]), pytrace=False)
