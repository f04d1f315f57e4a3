"""Fractional `arange`, `linspace`, `logspace` and windows are kernels on a GPU."""

import pytest
import torch

import eagerbackend as eb
from tests.planning import kernels_of, on_each_gpu
from tests.support import assert_identical, assert_same

SPACES = [(0, 999, 50), (-3.3, 7.7, 1001), (0.03, 0.11, 100_003), (-4e3, 1e3, 7001), (2, 5, 1)]
RANGES = [(0, 100, 0.1), (-1e6, 1e6, 1000.1), (1, 1e-6, -1 / 70), (5.0, 9, 1), (0.5, 0.5, 2)]


def on(gpu, make):
    with eb.backend(gpu), eb.configure(strict=True):
        made = make()
        eb.synchronize()
    assert eb.stats().compiled_ops
    return made


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.bfloat16])
def test_linspace_has_torchs_bits(gpu, dtype):
    def make():
        short = [space for space in SPACES if space[2] < 60_000 or dtype is not torch.float16]
        return [torch.linspace(*space, dtype=dtype) for space in short]

    assert_identical(on(gpu, make), make())


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_other_sequences(gpu, dtype):
    def make():
        ranges = [torch.arange(*bounds, dtype=dtype) for bounds in RANGES]
        spaces = [torch.linspace(*space, dtype=dtype) for space in SPACES]
        powers = torch.logspace(-30, 30, 999, dtype=dtype), torch.logspace(0, 9, 10, 2, dtype=dtype)
        into = torch.arange(0, 3, 0.25, out=torch.empty(0, dtype=dtype))
        windows = torch.hann_window(400, dtype=dtype), torch.kaiser_window(51, False, dtype=dtype)
        return ranges, spaces, powers, into, windows

    ours, expected = on(gpu, make), make()
    assert_same(ours, expected)
    assert_identical(*([x[[0, -1]] for x in made[1]] for made in (ours, expected)))


@pytest.mark.quick
@on_each_gpu
def test_float32_needs_no_float64(target):
    kernels = kernels_of(lambda: (torch.arange(0, 9, 0.1), torch.linspace(0, 1, 9)), target=target)
    assert kernels and not any(node.dtype == "f64" for kernel in kernels for node in kernel.nodes)


def test_whole_timesteps(gpu):
    def make():
        return [torch.linspace(0, 999, n, dtype=torch.int64) for n in (4, 10, 28, 50, 112, 1000)]

    assert_identical(on(gpu, make), make())


def test_bad_bounds_get_torchs_errors(gpu):
    with eb.backend(gpu):
        for bounds in (0, 1, 0.0), (1, 0, 0.5), (0, float("inf"), 0.5):
            with pytest.raises(RuntimeError, match=r"step|unsupported range"):
                torch.arange(*bounds)
        with pytest.raises(RuntimeError, match="number of steps"):
            torch.linspace(0, 1, -1)
