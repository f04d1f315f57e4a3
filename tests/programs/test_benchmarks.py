"""What the demo times, and which results get into the manual."""

import os
import shutil

import pytest

from benchmarks import manual, provenance, report
from examples.allocator import KEEPING
from tests.support import ROOT, run_python

TIME = {"seconds": 0.123, "spread": 0.0}
RACE = {"a new program": {"native": TIME, "fused": TIME}}


@pytest.fixture
def setting():
    return provenance.setting("cpu", "benchmarks")


@pytest.fixture
def page(tmp_path, setting):
    """Its plot is empty, and it is for this machine."""
    tables = "".join(f"<!-- {section} -->\n| old |\n\n" for section in report.SECTIONS)
    (page := tmp_path / "performance.md").write_text(
        f"<!-- measured on: {setting['machine']} -->\n{tables}"
    )
    (tmp_path / "speed.svg").touch()
    return page


def keep(folder, section, setting, **changes):
    provenance.save(folder / f"{section}.json", RACE, setting | {"extent": "whole"} | changes)


@pytest.mark.quick
def test_only_whole_results_of_this_code_and_machine_are_written(tmp_path, page, setting):
    keep(tmp_path, "models", setting)
    keep(tmp_path, "arrays", setting, code="earlier")
    keep(tmp_path, "variety", setting, machine="another")
    keep(tmp_path, "programs", setting, extent="part")
    keep(tmp_path, "chains", setting, device=["vulkan:0", "llvmpipe"])
    (tmp_path / "more_models.json").write_text('{"sentiment": {}}')
    (tmp_path / "new_shapes.json").write_text('{"sett')
    lines = manual.write(tmp_path, setting, tmp_path)
    assert lines[0] == f"Written to {page}: models"
    assert {
        "Left out, as it was measured with other code: arrays",
        "Left out, as it was measured on another machine: variety",
        "Left out, as it was measured only in part: programs",
        "Left out, as it was measured on another device: chains",
        "Left out, as it does not say what it was measured on: more_models new_shapes",
        "The plot stays as it was, since it also shows: arrays programs kernels",
    } < set(lines)
    assert "<!-- models -->\n" + report.programs(RACE) in page.read_text()
    assert page.read_text().count("| old |") == len(report.SECTIONS) - 1
    assert not (tmp_path / "speed.svg").read_text()


@pytest.mark.quick
@pytest.mark.parametrize(
    ("change", "why"),
    [({"machine": "a Xeon"}, "a Xeon must fill it all"), ({"device": ["cuda:0", ""]}, "for cpu")],
)
def test_a_page_never_holds_two_machines_figures(tmp_path, page, setting, change, why):
    before = page.read_text()
    keep(tmp_path, "models", setting | change)
    with pytest.raises(manual.Refusal, match=why):
        manual.write(tmp_path, setting | change, tmp_path)
    assert page.read_text() == before


def test_another_machine_may_fill_the_whole_page(tmp_path, page, setting, monkeypatch):
    """It is not quick: matplotlib's first plot starts a process, to list the fonts."""
    monkeypatch.setattr(report, "SECTIONS", {"models": report.programs})
    keep(tmp_path, "models", setting := setting | {"machine": "a Xeon"})
    assert "now for a Xeon" in manual.write(tmp_path, setting, tmp_path)[-1]
    assert "<!-- measured on: a Xeon -->" in page.read_text()
    assert "a new program" in (tmp_path / "speed.svg").read_text()


@pytest.mark.quick
def test_the_manual_has_a_table_for_each_section_and_names_its_machine():
    text = (ROOT / "docs/performance.md").read_text()
    assert text.count("<!-- measured on: ") == 1
    assert all(f"<!-- {section} -->\n|" in text for section in report.SECTIONS)


@pytest.mark.quick
def test_a_change_to_the_cpp_makes_results_stale(tmp_path, monkeypatch):
    monkeypatch.setattr(provenance, "ROOT", tmp_path)
    shutil.copytree(ROOT / "csrc", tmp_path / "csrc")
    keep(tmp_path, "models", before := provenance.setting("cpu", "benchmarks"))
    assert provenance.why_stale(tmp_path / "models.json", before) is None
    (tmp_path / "csrc/new.h").write_text("#pragma once")
    after = provenance.setting("cpu", "benchmarks")
    assert "other code" in provenance.why_stale(tmp_path / "models.json", after)


@pytest.mark.long
def test_stale_conformance_results_reach_no_table(tmp_path, monkeypatch):
    from tests.conformance import databases

    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "build/conformance/cpu").mkdir(parents=True)
    (tmp_path / "docs").mkdir()
    for name in databases.NAMES["optimizers"]:
        provenance.save(folder / f"{name}.json", {}, {"code": "earlier"})
    flags = "--keep", "--databases", "optimizers", "--write-table"
    printed = run_python("-m", "tests.conformance", *flags).stdout
    assert "with other code" in printed and "table was not written" in printed
    assert not os.listdir("docs")


def test_the_demo_has_the_benchmarks_allocator(tmp_path):
    """It starts again with the variables, and stops here at the first import after that."""
    (tmp_path / "sitecustomize.py").write_text(
        f"import os\nif all(os.environ.get(name) == value for name, value in {KEEPING}.items()):\n"
        "    print('keeping', flush=True)\n    os._exit(0)\n"
    )
    done = run_python(ROOT / "examples/demo.py", PYTHONPATH=f"{ROOT}:{tmp_path}")
    assert done.stdout == "keeping\n"
