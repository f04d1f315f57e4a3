"""Kernels are planned for a target, whatever this machine has."""

import pytest
import torch
import torch.nn.functional as F

import eagerbackend as eb
from eagerbackend._devices import targets
from eagerbackend._devices.bundling import BundlingDevice
from tests.support import run_python

NAMED = targets.named()
AMD = NAMED["x86-64-v4"]
INTEL = AMD._replace(processor="GenuineIntel 6 143")
WITH_AMX = targets.cpu("x86_64", (*AMD.features, "amx_bf16"))


def kernels_for(target, function, *tensors):
    device = BundlingDevice("cpu")
    device.target = target
    with eb.configure(fast_path=False):
        result = function(*(eb.to(tensor, device) for tensor in tensors))
        torch.testing.assert_close(result.tolist(), function(*tensors).tolist())
    return list(device.collected)


@pytest.mark.parametrize(
    ("target", "dtype", "forms"),
    [
        (NAMED["x86-64-v2"], torch.float32, []),
        (AMD, torch.float32, ["dots"]),
        (INTEL, torch.float32, ["panels"]),
        (AMD, torch.bfloat16, ["dots"]),
        (WITH_AMX, torch.bfloat16, []),
    ],
)
def test_a_product_is_planned_for_the_processor(target, dtype, forms):
    x, weight = torch.ones(40, 768, dtype=dtype), torch.ones(64, 768, dtype=dtype)
    kernels = kernels_for(target, F.linear, x, weight)
    assert [kernel.contraction.attr.form for kernel in kernels if kernel.contraction] == forms


@pytest.mark.parametrize("name", ["cuda", "sm_70", "vulkan", "rdna3"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_matrix_units_are_used_for_the_types_that_they_take(name, dtype):
    x = torch.ones(128, 128, dtype=dtype)
    kernels = kernels_for(NAMED[name], torch.mm, x, x)
    has_units = name == "cuda" or (name, dtype) == ("rdna3", torch.float16)
    assert kernels and any(kernel.matrix_form for kernel in kernels) == has_units


@pytest.mark.parametrize(
    ("multiprocessors", "registers", "side"), [(16, 256, 128), (16, 64, 64), (132, 256, 32)]
)
def test_a_tile_is_the_largest_that_fits_the_registers_and_fills_the_gpu(
    multiprocessors, registers, side
):
    target = NAMED["vulkan"]._replace(multiprocessors=multiprocessors, vector_registers=registers)
    (kernel,) = kernels_for(target, torch.mm, torch.ones(512, 64), torch.ones(64, 512))
    assert kernel.contraction.attr.side == side


def test_a_kernel_has_no_more_buffers_than_the_target_binds():
    tensors, target = torch.ones(9, 8).unbind(), NAMED["vulkan"]._replace(most_buffers=4)
    kernels = kernels_for(target, lambda *all: sum(all), *map(torch.clone, tensors))
    assert max(len(kernel.buffers) for kernel in kernels) == 4


@pytest.mark.skipif("avx2" not in targets.host().features, reason="it plans no products")
@pytest.mark.parametrize("name", ["x86-64-v2", "x86-64-v3"])
def test_a_bundle_serves_a_processor_that_would_plan_otherwise(name, tmp_path):
    script, bundle = tmp_path / "script.py", tmp_path / "script.ebundle"
    script.write_text("import torch\nprint((torch.ones(40, 768) @ torch.ones(64, 768).T)[0, 0])")
    run_python("-m", "eagerbackend", "bundle", "--target", name, "-o", bundle, script)
    done = run_python(code=f"""
        from eagerbackend._devices import targets
        intel = targets.host()._replace(processor="GenuineIntel 6 143")
        targets.host = lambda: intel
        eb.configure(bundle={str(bundle)!r}, cache_dir={str(tmp_path)!r})
        eb.set_backend("cpu")
        exec(open({str(script)!r}).read())
        assert not eb.stats().compiles and not eb.stats().fallback_ops
    """)  # fmt: skip
    assert "768." in done.stdout and "lacks a kernel" not in done.stderr
