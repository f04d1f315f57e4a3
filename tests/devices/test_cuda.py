"""CUDA without a GPU: compiled PTX, and our use of the driver, against a stand-in for it."""

import re

import pytest

from tests.machine_code import assemble
from tests.support import modules_of, run_python


def test_devices_transfers_and_launches(with_fake_driver):
    with_fake_driver("""
        import threading, pytest
        assert [str(d) for d in eb.devices()[1:3]] == ["cuda:0", "cuda:1"]
        assert [d.target.arch for d in eb.devices()[1:3]] == ["sm_80", "sm_70"]
        with pytest.raises(eb.DeviceError, match="has 2 device"):
            eb.set_backend("cuda:2")
        x, moved = torch.randn(3_000_001), []
        thread = threading.Thread(target=lambda: moved.append(eb.Tensor(x, "gpu")))
        thread.start(), thread.join()
        assert str(eb.device_of(moved[0])) == "cuda:0"
        assert torch.equal(eb.to_torch(eb.to(moved[0][5:], "cuda:1")), x[5:])
        eb.synchronize(moved[0] + 1)
        assert driver.fake_launches() == eb.stats().launches == 1
        with pytest.raises(torch.OutOfMemoryError):
            eb.synchronize(moved[0].expand(40, -1) + 1)
        assert moved[0][7].item() == x[7].item()
        moved.clear(), eb.empty_cache()
        assert (driver.fake_current(), driver.fake_stray_frees()) == (0, 0)
    """)


def test_the_reporter_reads_each_gpu_and_restores_the_context(with_fake_driver):
    done = with_fake_driver("""
        from eagerbackend import compat
        eb.devices()
        state = driver.fake_retained(), driver.fake_current()
        compat.print_free_mem()
        assert eb.memory_info("cuda").driver_total == 8 << 30
        assert (driver.fake_retained(), driver.fake_current()) == state

        import os
        for name in "cuInit cuDeviceGet cuCtxPushCurrent_v2 cuMemGetInfo_v2".split():
            os.environ["FAKE_CUDA_FAILS"] = name
            assert eb.memory_info("cuda").driver_used is None
            assert (driver.fake_retained(), driver.fake_current()) == state
    """)
    assert done.stdout == "GPU 0 memory: used=300\nGPU 1 memory: used=600\n"
    assert "cuMemGetInfo_v2 returned error 999" in done.stderr


def test_a_driver_that_does_not_start(with_fake_driver):
    done = with_fake_driver("\n eb.set_backend('cuda')", FAKE_CUDA_FAILS="cuInit", check=False)
    assert re.search("DeviceError.*cuInit returned error 999.*Install", done.stderr)


def test_only_huge_tensors_get_64_bit_positions(with_fake_driver):
    with_fake_driver("""
        import re
        from eagerbackend._compiler import kernel_cache
        from eagerbackend._runtime import flush, storage

        eb.configure(strict=True)
        for rows, is_wide in ((1 << 10, False), (1 << 22, True)):
            y = eb.Tensor(torch.ones(1 << 10), "cuda").expand(rows, -1) + 1
            run = flush.prepare(storage.cell_of(y).writer)
            (kernel,) = (launch.kernel for plan in run.plans() for launch in plan.launches)
            binary = kernel_cache.request({kernel: "add"}, run.device.target)[kernel].result()
            assert kernel.is_wide == is_wide == (b"div.u64" in binary)
            assert not (is_wide and re.search(rb"mul.wide.[su]32 .*, 4;", binary))
            del y, run
    """)


def test_a_chain_with_many_parameters_is_cut_to_fit(with_fake_driver):
    with_fake_driver("""
        eb.configure(strict=True)
        x = eb.Tensor(torch.ones(9, 9, 9, 9), "cuda")
        windows = [x[i % 5 :, i // 5 % 5 :, i // 25 :][:4, :4, :4, :4] for i in range(64)]
        eb.synchronize(sum(window * i for i, window in enumerate(windows)))
        assert 1 < driver.fake_launches() < 6
    """)


@pytest.mark.long
def test_parity_and_model_kernels_compile_and_assemble(tmp_path):
    script, bundle = tmp_path / "script.py", tmp_path / "cuda.ebundle"
    script.write_text(
        "import eagerbackend as eb\nfrom tests import gpu_check\neb.set_backend(None)\n"
        "for part in gpu_check.parity, gpu_check.models: part('cuda', gpu_check.Pace(False))\n"
    )
    done = run_python("-m", "eagerbackend", "bundle", "--target", "cuda", "-o", bundle, script)
    assert int(re.search(r"(\d+) kernels", done.stderr)[1]) > 300
    for ptx in modules_of(bundle):
        assert b".target sm_80" in ptx
        # Without a rounding mode, the assembler may contract or approximate these.
        assert not re.search(
            rb"\b(add|sub|mul)(\.ftz)?\.f(32|64)|(div|rcp|rsqrt)\.(approx|full)", ptx
        )
        assemble(ptx, tmp_path, "-O0")
