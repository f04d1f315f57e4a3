"""Imports follow the pipeline one way."""

import re

import pytest

from tests.support import ROOT

MAY_IMPORT = {
    "_core": set(),
    "_runtime": {"_core"},
    "_lowering": {"_core"},
    "_compiler": {"_core", "_lowering"},
    "_graph": {"_core"},
    "_ops": {"_core", "_graph"},
    "_engine": {"_core", "_graph", "_compiler", "_runtime"},
    "_dispatch": {"_core", "_graph", "_ops", "_engine", "_compiler", "_runtime"},
    "_parallel": {"_core", "_dispatch", "_runtime"},
}
WITHOUT = {"_graph": "torch|iree", "_ops": "torch|iree", "_lowering": r"torch\b"}


@pytest.mark.parametrize("stage", MAY_IMPORT)
def test_imports(stage):
    source = "".join(path.read_text() for path in (ROOT / "eagerbackend" / stage).rglob("*.py"))
    assert set(re.findall(r"from eagerbackend\.(\w+)", source)) <= MAY_IMPORT[stage] | {stage}
    assert not re.search(rf"^\s*(from|import) ({WITHOUT.get(stage, '$^')})", source, re.MULTILINE)
