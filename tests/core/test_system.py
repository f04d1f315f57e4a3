"""One module knows the platform, and one that is not supported is refused."""

import re

import pytest

from tests.support import ROOT, run_python

SEAMS = "eagerbackend/_core/system.py", "csrc/shared/system.h"
ASKING = r"sys\.platform|os\.name|import platform|fcntl|register_at_fork|/proc/|_WIN32|unistd\.h"
ON_A_MAC = """
import platform, sys, torch
sys.platform, platform.system, platform.machine = "darwin", lambda: "Darwin", lambda: "arm64"
sys.modules["eagerbackend._core.runtime"] = None  # it is not built there
"""


@pytest.mark.quick
def test_only_the_seam_asks_for_the_platform():
    sources = *(ROOT / "eagerbackend").rglob("*.py"), *(ROOT / "csrc").rglob("*.[ch]*")
    asking = {path for path in sources if re.search(ASKING, path.read_text())}
    assert asking == {ROOT / name for name in SEAMS}


def test_a_mac_gets_one_error_and_can_go_on_natively():
    program = """
import eagerbackend as eb
try:
    eb.set_backend("cpu")
except eb.DeviceError as error:
    print(error, torch.ones(2).sum(), sep="\\n")
import runpy
runpy.run_module("eagerbackend", run_name="__main__")
"""
    done = run_python("-c", ON_A_MAC + program, check=False)
    refusal, result = done.stdout.splitlines()
    assert refusal.endswith("and this is macOS on arm64") and result == "tensor(2.)"
    assert (done.returncode, done.stderr) == (1, refusal + "\n")
