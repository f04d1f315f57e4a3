"""All that a kernel's code depends on is in its key, in the cache and in a bundle."""

import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from eagerbackend._compiler import disk_cache, workers
from eagerbackend._core import bundle
from eagerbackend._core import kernel as constants
from eagerbackend._core.kernel import DYNAMIC, Access, Kernel, Node, Store
from eagerbackend._core.target import PLANNING_FIELDS, Target
from eagerbackend._devices import targets
from tests.support import ROOT, changing_manifest

TARGETS = targets.named()
NODES = Node("load", "f32", (), 0), Node("exp", "f32", (0,))
ACCESSES = Access(0, (1, DYNAMIC)), Access(1, (DYNAMIC, 1))
TRANSPOSING = Kernel((False, False), False, ("f32", "f32"), (), ACCESSES, NODES, (Store(1, 1),))
PLAIN = TRANSPOSING._replace(accesses=tuple(Access(n, (DYNAMIC, DYNAMIC)) for n in (0, 1)))


def changed(record, field):
    value = getattr(record, field)
    if isinstance(value, tuple):
        return record._replace(**{field: (*value, *value[-1:]) or ("new",)})
    return record._replace(**{field: value + "0" if isinstance(value, str) else (value or 0) + 1})


def bundle_of(kernel, name, folder):
    bundle.write(folder / "one.ebundle", TARGETS[name], {kernel: b"\0code"})
    return bundle.Bundle(folder / "one.ebundle")


@pytest.mark.parametrize("field", Kernel._fields)
@pytest.mark.parametrize("name", ["x86-64-v3", "vulkan"])
def test_each_field_of_a_kernel_counts(field, name, tmp_path):
    other, recorded = changed(PLAIN, field), bundle_of(PLAIN, name, tmp_path)
    assert disk_cache.key_of(other, TARGETS[name]) != disk_cache.key_of(PLAIN, TARGETS[name])
    assert [recorded.find(PLAIN), recorded.find(other)] == [b"\0code", None]


@pytest.mark.parametrize(("name", "device"), [("cuda", "cuda"), ("vulkan", "rdna3")])
def test_a_gpus_bundle_from_before_subgroups_is_planned_as_it_was(name, device, tmp_path):
    path = bundle_of(PLAIN, name, tmp_path).path
    with changing_manifest(path) as manifest:
        del manifest["gpu"]
    old = bundle.Bundle(path)
    planned = old.planned_for(TARGETS[device])
    assert old.fits(TARGETS[device]) and old.find(PLAIN)
    assert (planned.subgroup_size, planned.matrix_units) == (0, TARGETS[name].matrix_units)


@pytest.mark.parametrize("field", Target._fields)
def test_a_field_of_the_target_counts_unless_the_compiler_never_sees_it(field):
    both = TARGETS["cuda"], changed(TARGETS["cuda"], field)
    keys = {disk_cache.key_of(PLAIN, target) for target in both}
    seen = {workers.Job("compile", PLAIN, target).target for target in both}
    assert len(keys) == len(seen) == (1 if field in PLANNING_FIELDS else 2)


@pytest.mark.parametrize(
    ("name", "kernel", "constant"),
    [
        ("x86-64-v3", PLAIN, "SCHEDULE_WORDS"),
        ("x86-64-v3", TRANSPOSING, "TILE_BYTES"),
        ("x86-64-v3", TRANSPOSING, "TRANSPOSE_TILE"),
        ("vulkan", PLAIN, "GPU_WORKGROUP"),
        ("cuda", PLAIN, "GPU_GRID_WIDTH"),
    ],
)
def test_a_kernel_that_is_launched_otherwise_is_not_found(
    name, kernel, constant, tmp_path, monkeypatch
):
    recorded = bundle_of(kernel, name, tmp_path)
    assert recorded.find(kernel)
    monkeypatch.setattr(constants, constant, getattr(constants, constant) * 2)
    assert recorded.find(kernel) is None


def test_each_source_that_a_compiler_process_runs_counts():
    code = f"""
import pickle, sys, types
sys.modules["eagerbackend"] = types.ModuleType("eagerbackend")
sys.modules["eagerbackend"].__path__ = [{str(ROOT / "eagerbackend")!r}]
from eagerbackend._compiler import lifeline, worker_main
for request in pickle.load(sys.stdin.buffer):
    worker_main._answer(*request)
for name, module in sys.modules.items():
    if name.startswith("eagerbackend."):
        print(module.__file__)
"""
    each = TARGETS["cpu"], TARGETS["vulkan"], TARGETS["cuda"], targets.reference()
    requests = pickle.dumps([("compile", [PLAIN], target) for target in each])
    printed = subprocess.check_output([sys.executable, "-c", code], input=requests).decode()
    imported = {
        path for path in map(Path, printed.splitlines()) if path.read_text().count("\n") > 1
    }
    assert len(imported) > 20 and imported <= set(disk_cache.compiler_sources())
