"""Running totals: across the edges of vectors and of a GPU's blocks, and fused on the CPU."""

import math

import pytest
import torch

import eagerbackend as eb
from tests.codegen.test_contractions import whole
from tests.ops.test_cpu_indexing import exactly
from tests.support import check_kernel

LENGTHS = pytest.mark.parametrize("length", [1, 64, 65, 4200])


@LENGTHS
def test_extremes_and_their_places(device, length):
    x = whole(3, length) + torch.arange(length) // 50 * torch.tensor([[1], [-1], [0]])
    x[2, length // 2 :: 100] = math.nan
    both = lambda x: (*x.cummax(1), *x.t().cummin(0))  # noqa: E731
    check_kernel(both, x, device=device, rtol=0, atol=0)
    check_kernel(both, x[:2].long(), device=device)


@LENGTHS
def test_log_sums(device, length):
    x = torch.randn(4, length) * 30
    x[1, : length // 2], x[2, length // 2], x[3, length // 3] = -math.inf, math.inf, math.nan
    check_kernel(lambda x: x.logcumsumexp(1), x, device=device)


@LENGTHS
def test_products(device, length):
    x = (torch.randn(2, length) / 20).exp() * torch.randn(2, length).sign()
    check_kernel(
        lambda x: (x.cumprod(1), x.sign().int().cumprod(1)), x, device=device, rtol=2e-5, atol=0
    )


@pytest.mark.parametrize("shape", [(300_001,), (100_001, 3)])
def test_a_long_sum_of_exponentials_keeps_its_small_terms(shape, device):
    expected = torch.arange(1, shape[0] + 1).double().log().float()
    with eb.configure(strict=True):
        found = eb.to_torch(eb.Tensor(torch.zeros(shape), device).logcumsumexp(0))
    torch.testing.assert_close(found.movedim(0, -1), expected.expand(shape[::-1]))


def test_a_product_whose_blocks_overflow(device):
    x = torch.full((3, 200), 2.0**10)
    x[0, 0], x[1, :70], x[2, 100] = 0, 2.0**-12, math.nan
    tiny = torch.finfo().tiny  # a GPU may flush what is smaller
    check_kernel(lambda x: x.cumprod(1), x, device=device, rtol=0, atol=tiny)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int8])
def test_the_cpu_rounds_and_wraps_as_torch_does(dtype):
    def program(x):
        return [f(x, dim, dtype=dtype) for f in (torch.cumsum, torch.cumprod) for dim in (0, 2)]

    for shape in (3, 5, 77), (40, 300, 3), (300, 2, 130):
        exactly(program, (torch.randn(shape) * 2 + 0.3).to(dtype))


def test_the_cpu_overflows_where_torch_does():
    x = torch.full((2, 40), 1e300, dtype=torch.float64)
    x[0, 0], x[1, ::2] = 0, 1e-300
    exactly(lambda x: (x.cumprod(1), (x * 1e8).cumsum(1)), x)


def test_a_scan_fuses_with_its_neighbours():
    def program(alpha, depth):
        weight = alpha * (1 - alpha).cumprod(1)
        return (weight * depth).cumsum(1) / weight.amax(1, keepdim=True)

    exactly(program, torch.rand(50, 99), torch.rand(99))
    assert eb.stats().launches == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
@pytest.mark.parametrize("split", [(300, 3), (7, 37)])
def test_a_neighbour_that_cuts_the_scans_dimension(dtype, split):
    x, row = whole(5, *split).to(dtype), whole(split[1]).to(dtype)
    exactly(lambda x, row: (x * row).flatten(1).cumsum(1).view(x.shape) + row, x, row)


def test_log_sums_of_many_rows():
    check_kernel(lambda x: (x.logcumsumexp(2), x.logcumsumexp(0)), torch.randn(3, 37, 50) * 9)


def test_in_place_broadcast_and_constant_terms():
    def program(x):
        ones, rows = torch.ones_like(x).cumsum(1), x[:, :1].expand(9, 50).cumsum(1)
        return ones + x.t()[:9].sum(), rows, x[0].expand(7, 50).cumsum(0), x.cumsum_(1).cumsum_(0)

    exactly(program, whole(9, 50))
