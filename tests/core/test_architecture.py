"""Imports follow the pipeline one way."""

import re

import pytest

from tests.support import ROOT

# Each may import only those after it.
STAGES = """_cli _report _parallel _api _interop _frontend _runtime _ops _schedule _ir _compiler
    _codegen _devices _core""".split()
WITHOUT = dict.fromkeys(("_ops", "_schedule", "_ir"), "torch|iree") | {"_codegen": r"torch\b"}


@pytest.mark.quick
@pytest.mark.parametrize("stage", STAGES)
def test_imports(stage):
    source = "".join(path.read_text() for path in (ROOT / "eagerbackend" / stage).rglob("*.py"))
    assert set(re.findall(r"from eagerbackend\.(\w+)", source)) <= set(
        STAGES[STAGES.index(stage) :]
    )
    assert not re.search(rf"^\s*(from|import) ({WITHOUT.get(stage, '$^')})", source, re.MULTILINE)
