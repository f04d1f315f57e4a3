"""Backend devices as torch's own: `iree:N` and `cuda:N`, and the serving example."""

import pytest

from tests.support import ROOT, require_device, require_torchscript, run_python


def run_cases(*names, **environment):
    files = (ROOT / f"tests/api/{name}_cases.py" for name in names)
    run_python("-m", "pytest", *files, "--tb=short", timeout=900, **environment)


@pytest.mark.long
@pytest.mark.parametrize("name", ["iree", "cuda"])
def test_registered_devices(name):
    run_cases("device_module", "torch_device", TEST_DEVICE_TYPE=name, EAGERBACKEND_KERNEL_RANDOM=0)


def test_the_device_module_without_any_cpp():
    run_cases("device_module", EAGERBACKEND_FAST_PATH=0)


@pytest.mark.long
@pytest.mark.parametrize("suffix", ["pt", "pt2"])
def test_saved_models_place_their_work_in_a_new_process(suffix, tmp_path):
    require_device("vulkan")
    if not (options := ["--pt2"] * (suffix == "pt2")):
        require_torchscript()
    run_python(ROOT / "examples/serving.py", "export", tmp_path, *options)
    assert (tmp_path / f"two_devices/1/model.{suffix}").exists()
    done = run_python(ROOT / "examples/serving.py", "run", tmp_path, *options)
    assert done.stdout.splitlines() == [
        "two_devices: [1.5, 6.0, 6.0] on iree:2 (cpu:2)",
        "two_devices: [0.5, -2.0, 0.0] on iree:0 (cpu:0)",
        "host_and_device: [1.5, 6.0, 6.0] on cpu (None)",
        "host_and_device: [0.5, -2.0, 0.0] on iree:3 (vulkan:0)",
    ]
