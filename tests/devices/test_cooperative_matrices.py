"""The tests of matrix units, on a lavapipe that has cooperative matrices of 8 x 8 x 8."""

import pytest

from tests import drivers
from tests.support import ROOT, run_python

# Lavapipe takes seconds to compile an attention, and has no bfloat16 units.
SLICES = {
    "products": "dtype0 and (16-8 or 72-200 or 67-45 or 40-9000 or epilogues or convolutions)",
    "bytes": "bytes",
    "attention": "dtype0 and (masked or 33-50)",
    "wide heads and dropout": "dtype0 and (70-200 or dropout)",
    "generation": "dtype0 and 1-300",
}


def run_slice(chosen, **variables):
    arguments = ROOT / "tests/codegen/test_gpu_halves.py", "-k", f"vulkan and ({chosen})"
    variables |= drivers.lavapipe_with_matrices() | {"TEST_MATRIX_UNITS": 1}
    done = run_python("-m", "pytest", "-rs", "-p", "no:cacheprovider", *arguments, **variables)
    assert "SKIPPED" not in done.stdout, done.stdout


@pytest.mark.long
@pytest.mark.parametrize("name", SLICES)
def test_on_lavapipe(name):
    run_slice(SLICES[name])


def test_the_validation_layer_finds_nothing():
    code = """
        import torch.nn.functional as F
        from eagerbackend._devices import registry
        from tests.support import check_kernel, launches_of

        target = registry.resolve("vulkan").target
        assert target.subgroup_size == 8 and [u.dtype for u in target.matrix_units] == ["f16", "i8"]
        x, y = torch.randint(-2, 3, (2, 72, 72)).half()
        with launches_of() as launches:
            check_kernel(lambda x, y: (x @ y).sum(1).cumsum(0), x, y, device="vulkan")
            qkv = torch.randn(3, 1, 1, 9, 8).half()
            check_kernel(F.scaled_dot_product_attention, *qkv, device="vulkan", rtol=0, atol=4e-3)
        assert sum(kernel.matrix_form == "copied" for kernel, _ in launches) == 2
    """
    done = run_python(code=code, **drivers.lavapipe_with_matrices(), **drivers.validation())
    said = done.stdout + done.stderr
    assert "Inserted device layer" in said and "differs from the portable" not in said
    assert "Validation Error" not in said, said[-3000:]


@pytest.mark.long
def test_with_the_devices_own_conversions_of_float16():
    """Lavapipe's are exact, though it does not promise that."""
    code = """
        import torch.nn.functional as F
        from eagerbackend._devices import registry
        from tests.support import check_kernel

        device = registry.resolve("vulkan")
        device.target = device.target._replace(features=(*device.target.features, "f16"))
        every = torch.arange(-(1 << 15), 1 << 15).short().view(torch.float16)
        for program in torch.Tensor.float, torch.Tensor.double, lambda x: x * 3 + 1:
            check_kernel(program, every, device=device, rtol=0, atol=0)
        qkv = torch.randn(3, 1, 2, 70, 16).half()
        check_kernel(F.scaled_dot_product_attention, *qkv, device=device, rtol=0, atol=2e-3)
    """
    done = run_python(code=code, **drivers.lavapipe_with_matrices())
    assert "differs from the portable" not in done.stderr


def test_a_portable_bundle_serves_a_device_with_matrix_units(tmp_path):
    script, bundle = tmp_path / "script.py", tmp_path / "script.ebundle"
    script.write_text("import torch\nx = torch.eye(64).half()\nprint((x @ x).cumsum(1).sum(1)[0])")
    run_python("-m", "eagerbackend", "bundle", "--target", "vulkan", "-o", bundle, script)
    command = "-m", "eagerbackend", "run", "--device", "vulkan", "--bundle", bundle, script
    done = run_python(*command, EAGERBACKEND_STRICT=1, **drivers.lavapipe_with_matrices())
    assert "64." in done.stdout and "lacks a kernel" not in done.stderr

    run_python("-m", "eagerbackend", "bundle", "--target", "rdna3", "-o", bundle, script)
    done = run_python(*command, check=False, **drivers.lavapipe_with_matrices())
    assert done.returncode and "is for another target" in done.stderr
