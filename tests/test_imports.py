"""import-linter compares a folder's children with each other, and so misses a cycle through its `__init__.py`."""

import tomllib
from graphlib import TopologicalSorter

import grimp
import pytest

from testkit import ROOT


@pytest.mark.quick
def test_the_modules_can_be_put_in_an_order_in_which_each_imports_only_earlier_ones():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    graph = grimp.build_graph(*project["tool"]["importlinter"]["root_packages"], cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(TopologicalSorter(imports).static_order())  # raises, and names the cycle
    assert order.index("contracts.records") < order.index("orchestrator.scheduling.run")
