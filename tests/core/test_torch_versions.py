"""What a user of another torch is told."""

import tomllib

import pytest

from eagerbackend._core import torch_version
from tests.support import ROOT, run_python


def test_an_untested_torch_warns_once():
    code = "import torch; torch.__version__ = '3.0.0a0'; import eagerbackend, eagerbackend.compat"
    warning = run_python("-c", code).stderr
    assert warning.count("tested with torch 2.11 to") == 1 and "3.0.0a0" in warning


def test_a_missing_private_api_names_the_supported_versions():
    code = "import torch; del torch._C._set_throw_on_mutable_data_ptr; import eagerbackend"
    last = run_python("-c", code, check=False).stderr.splitlines()[-1]
    assert "has no torch._C._set_throw_on_mutable_data_ptr" in last and "torch 2.11 to" in last


@pytest.mark.quick
def test_the_oldest_tested_torch_is_the_oldest_admitted():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert f"torch>={torch_version.OLDEST}" in project["dependencies"]
