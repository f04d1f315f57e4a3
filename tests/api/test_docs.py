"""The manual's examples run, its links lead somewhere, and it lists every reason."""

import ast
import re

import pytest

import eagerbackend as eb
from eagerbackend import compat
from eagerbackend._compiler import notices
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
    for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", text):
        target = PAGES[page].parent / (link or page)
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), (link, anchor)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


# The position of the reason among the arguments of each function that takes one.
TAKES_REASON = {
    **dict.fromkeys(["NoKernel", "Rejected", "CompileError", "run_all", "run_own", "idle"], 0),
    **dict.fromkeys(["require", "flush", "flush_until", "compute", "_native_on_host"], 1),
    "run": 4,
}


def texts_of(node, constants):
    match node:
        case ast.Constant(str(text)):
            yield text
        case ast.JoinedStr(parts):
            yield "".join(p.value if isinstance(p, ast.Constant) else "..." for p in parts)
        case ast.IfExp():
            yield from (*texts_of(node.body, constants), *texts_of(node.orelse, constants))
        case ast.Name(name) | ast.Attribute(attr=name):
            yield from constants.get(name, ())


def reasons_in_source():
    files = (ROOT / "eagerbackend").rglob("*.py")
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text()))]
    constants = {}
    for node in nodes:
        match node:
            case ast.Assign([ast.Name(name)]) if name.isupper() or name in (
                "reason",
                "flush_reason",
            ):
                constants.setdefault(name, []).extend(texts_of(node.value, {}))
    yield from (*constants["reason"], *constants["flush_reason"])
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        position = TAKES_REASON.get(ast.unparse(call.func).rpartition(".")[2])
        if position is not None and position < len(call.args):
            yield from texts_of(call.args[position], constants)


@pytest.mark.quick
def test_every_reason_is_listed():
    listed = re.findall(r"`([^`]+)`", PAGES["reasons.md"].read_text())
    patterns = [re.escape(text).replace(re.escape("..."), ".+") for text in listed]
    reasons = {*reasons_in_source(), notices.FIRST_TIME}
    reasons |= {f"new {aspect}" for aspect in notices._ASPECTS.values()}
    assert len(reasons) > 80
    assert not [r for r in reasons if r and not any(re.fullmatch(p, r) for p in patterns)]
