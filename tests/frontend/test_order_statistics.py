"""On a GPU, `unique`, medians and their kin are a sort and a few kernels."""

import math

import pytest
import torch

import eagerbackend as eb
from tests.support import assert_identical, check_kernel

EXACTLY = {"rtol": 0, "atol": 0}
ALL = {"return_inverse": True, "return_counts": True}


def with_ties(*shape, dtype=torch.float32, kinds=40):
    return (torch.randint(kinds, shape) - kinds // 2).to(dtype)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((1,), torch.bool), ((37, 5), torch.int64), ((200_003,), torch.float32), ((99,), torch.half)],
)
def test_unique(gpu, shape, dtype):
    def program(x):
        return x.t().unique(**ALL), x.unique_consecutive(**ALL), x.unique()

    check_kernel(program, with_ties(*shape, dtype=dtype), device=gpu, **EXACTLY)


def test_each_nan_is_unique(gpu):
    x = torch.tensor([math.nan, 1, math.inf, math.nan, 1, -math.inf])
    check_kernel(lambda x: x.unique(return_counts=True), x, device=gpu, **EXACTLY)
    rows = x.view(3, 2)
    assert_identical(eb.Tensor(rows, gpu).unique(dim=0), rows.unique(dim=0))


@pytest.mark.parametrize(("shape", "dim"), [((2, 5003), 1), ((70, 7), 0), ((2, 90, 3), -2)])
@pytest.mark.long
def test_unique_slices(gpu, shape, dim):
    def program(x):
        return x.unique(dim=dim, **ALL), x.unique_consecutive(dim=dim, **ALL)

    check_kernel(program, with_ties(*shape, kinds=2).long(), device=gpu, **EXACTLY)


@pytest.mark.parametrize(("shape", "dim"), [((), 0), ((9, 1000), 1), ((101, 6), 0)])
def test_medians_with_ties_and_nan(gpu, shape, dim):
    def program(x):
        medians = x.requires_grad_().median(dim), x.nanmedian(dim, True), x.median(), x.nanmedian()
        return medians, torch.autograd.grad(medians[1].values.sum() + medians[3], x)

    x = with_ties(*shape)
    x.view(-1)[7::1700] = math.nan
    check_kernel(program, x, device=gpu, **EXACTLY)


def test_kthvalue_and_mode_point_at_their_values(gpu):
    x = with_ties(7, 500, dtype=torch.int64)
    for function in lambda x: x.kthvalue(123), lambda x: x.mode():
        with eb.configure(strict=True):
            values, indices = function(ours := eb.Tensor(x, gpu))
        assert_identical([values, ours.gather(1, indices[:, None])[:, 0]], [function(x).values] * 2)
    with pytest.raises(RuntimeError, match="out of range"):
        ours.kthvalue(501)


@pytest.mark.parametrize("count", [0, 3000])
def test_isin(gpu, count):
    def program(x, tests):
        among = torch.isin(x.t(), tests), torch.isin(x, tests.long(), invert=True)
        return among, torch.isin(x, 3), torch.isin(3, x)

    x, tests = with_ties(300, 70, kinds=9000), with_ties(count, kinds=9000)
    x[0, :2], tests[::2], tests[1:2] = torch.tensor([math.nan, math.inf]), math.nan, math.inf
    check_kernel(program, x, tests, device=gpu, **EXACTLY)


def test_a_variance_of_too_few_elements_warns(gpu):
    def program(x):
        with pytest.warns(UserWarning, match="degrees of freedom"):
            return x[:1].std(0), torch.var_mean(x, 1, correction=900), x[:0].var()

    check_kernel(program, torch.randn(3, 700), device=gpu)
