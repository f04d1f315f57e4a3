"""Bundles from an earlier release open, and one that no longer serves says what to do."""

import json
import re
import shlex
import shutil

import pytest
import torch

from tests.cli.test_cli import NO_COMPILERS
from tests.support import ROOT, require_device, run_python

FIXTURES = ROOT / "tests/fixtures"
SCRIPT = FIXTURES / "released_script.py"
TARGETS = {"cpu": "x86-64-v2", "vulkan": "vulkan"}
# Two reads, so two flushes, of kernels that no released bundle has.
OTHER_SCRIPT = """
import torch
x = torch.linspace(1, 2, 40)
print(round(x.log().amax().item(), 4), round(x.rsqrt().amin().item(), 4))
"""


def run(script, device, bundle, *, launcher=("-m", "eagerbackend"), **environment):
    arguments = "run", "--device", require_device(device), "--bundle", bundle, script
    done = run_python("-W", "always::RuntimeWarning", *launcher, *arguments, **environment)
    return done.stdout, re.findall(r"Record it again with `(.*)`", done.stderr)


@pytest.fixture(scope="module")
def expected():
    return json.loads(run_python(SCRIPT).stdout)


@pytest.mark.parametrize("device", TARGETS)
@pytest.mark.parametrize("compilers", [True, False])
def test_a_released_bundle_opens_and_its_script_is_right(device, compilers, expected, tmp_path):
    bare = {"launcher": ("-c", NO_COMPILERS), "EAGERBACKEND_CACHE_DIR": tmp_path}
    bundle = FIXTURES / f"released.{TARGETS[device]}.ebundle"
    printed, commands = run(SCRIPT, device, bundle, **({} if compilers else bare))
    torch.testing.assert_close(json.loads(printed), expected, rtol=1e-5, atol=1e-5)
    assert len(commands) <= 1


@pytest.mark.long
@pytest.mark.parametrize("device", TARGETS)
def test_one_warning_gives_a_command_that_mends_the_bundle(device, tmp_path):
    script, bundle = tmp_path / "other.py", tmp_path / "my kernels.ebundle"
    script.write_text(OTHER_SCRIPT)
    shutil.copy(FIXTURES / f"released.{TARGETS[device]}.ebundle", bundle)
    printed, (command,) = run(script, device, bundle)
    assert printed == "0.6931 0.7071\n"
    words = shlex.split(command)
    assert words[:4] == ["eagerbackend", "bundle", "--target", TARGETS[device]]
    assert words[-2:] == ["SCRIPT", "ARGS"]
    run_python("-m", *words[:-2], script)
    assert run(script, device, bundle) == (printed, [])


@pytest.mark.parametrize(
    ("name", "device", "launches"),
    [("released.x86-64-v2.ebundle", "cpu", 3), ("released-later.vulkan.ebundle", "vulkan", 4)],
)
def test_a_released_bundle_runs_on_its_own_kernels(name, device, launches, expected, tmp_path):
    done = run_python(code=f"""
        eb.configure(bundle={str(FIXTURES / name)!r})
        eb.set_backend("{require_device(device)}")
        exec(open({str(SCRIPT)!r}).read())
        assert eb.stats().launches == {launches} and not eb.stats().compiles, eb.stats()
    """, EAGERBACKEND_CACHE_DIR=tmp_path)  # fmt: skip
    assert "lacks a kernel" not in done.stderr
    torch.testing.assert_close(json.loads(done.stdout), expected, rtol=1e-5, atol=1e-5)
