"""`histc` and `bincount` on a GPU."""

import math

import pytest
import torch

import eagerbackend as eb
from tests.codegen.test_contractions import whole
from tests.support import check_error, check_kernel


@pytest.mark.parametrize("bins", [1, 7, 100, 5000])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_histc(gpu, bins, dtype):
    def program(x, odd):
        return x.t().histc(bins), x[:1, :1].histc(bins), odd.histc(bins, -0.7, 1.3)

    odd = torch.cat([torch.linspace(-0.7, 1.3, 701), torch.tensor([math.nan, math.inf, -1.0])])
    check_kernel(program, torch.randn(73, 79, dtype=dtype), odd.to(dtype), device=gpu)


def test_histc_with_a_range_reads_nothing(gpu, strict):
    counts = (eb.Tensor(torch.arange(9.0), gpu) % 4).histc(4, 0, 3)
    eb.synchronize()
    assert not eb.stats().bytes_to_host and counts.tolist() == [3, 2, 2, 2]


@pytest.mark.parametrize("size, dtype", [(3, torch.uint8), (9000, torch.int32), (90, torch.int64)])
def test_bincount(gpu, size, dtype):
    def program(x, weights):
        weighted = x.bincount(weights), x.bincount(weights.half())
        return x.bincount(), x[::3].bincount(minlength=size + 5), x[:0].bincount(None, 2), weighted

    check_kernel(program, torch.randint(size, (6001,), dtype=dtype), whole(6001), device=gpu)


def test_errors_are_torchs(gpu):
    x = torch.tensor([1.0, -2.0, math.inf])
    check_error(torch.histc, x, device=gpu)
    check_error(lambda x: x.histc(0), x[:2], device=gpu)
    check_error(lambda x: x.histc(3, 2, 1), x[:2], device=gpu)
    check_error(torch.histc, x[:2].long(), device=gpu)
    check_error(torch.bincount, x[:2].long(), device=gpu)
    check_error(torch.bincount, x[:1].long(), x, device=gpu)
