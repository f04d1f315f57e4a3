"""The manual's examples run, and its links lead somewhere."""

import re

import pytest

import eagerbackend as eb
from eagerbackend import compat
from tests.support import ROOT, run_python

PAGES = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}


@pytest.mark.parametrize("page", PAGES)
def test_page(page, monkeypatch):
    monkeypatch.setattr(compat.torch_mlir_tensor, "backend", None)
    text = PAGES[page].read_text()
    for example in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        if "register_torch_devices" in example:  # it changes torch for good
            run_python(code=example)
            continue
        eb.reset_stats()
        exec(example, {})
        assert eb.stats().launches > 0
        eb.set_backend(None)
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (PAGES[page].parent / link).exists(), link
