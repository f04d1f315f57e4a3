"""Each fixture runs code in a new process, on a stand-in for a GPU whose counters it can read."""

import json
import subprocess

import pytest

from tests import cuda_simulator
from tests.support import ROOT, require_device, run_python


def _runner(name, library, variables):
    def run(code, **environment):
        start = f"import ctypes; {name} = ctypes.CDLL({str(library)!r})\nif True:"
        return run_python(code=start + code, timeout=900, **variables, **environment)

    return run


@pytest.fixture(scope="session")
def on_card(tmp_path_factory):
    require_device("vulkan")
    folder = tmp_path_factory.mktemp("card")
    library, source = folder / "card.so", ROOT / "tests/fake_discrete_gpu.cpp"
    subprocess.run(["c++", "-std=c++17", "-shared", "-fPIC", "-o", library, source], check=True)
    driver = {"library_path": str(library), "api_version": "1.3.0"}
    (folder / "card.json").write_text(json.dumps({"file_format_version": "1.0.0", "ICD": driver}))
    return _runner("card", library, {"VK_ICD_FILENAMES": folder / "card.json"})


@pytest.fixture(scope="session")
def with_fake_driver(tmp_path_factory):
    variables = cuda_simulator.build(tmp_path_factory.mktemp("driver"), runs_kernels=False)
    return _runner("driver", "libcuda.so.1", variables)


@pytest.fixture(scope="session")
def on_simulator(tmp_path_factory):
    variables = cuda_simulator.build(tmp_path_factory.mktemp("simulator"), runs_kernels=True)
    return _runner("driver", "libcuda.so.1", variables)
