"""The accuracy of the math library over whole ranges, in units of the last place."""

import math

import pytest
import torch

import eagerbackend as eb
from tests.support import assert_identical, check_kernel, plain

FUNCTIONS = [
    "exp",
    "exp2",
    "expm1",
    "log",
    "log1p",
    "log2",
    "log10",
    "sin",
    "cos",
    "tan",
    "asin",
    "acos",
    "atan",
    "sinh",
    "cosh",
    "tanh",
    "asinh",
    "acosh",
    "atanh",
    "erf",
    "erfc",
    "sqrt",
]


def spread_over_all_magnitudes(dtype):
    info = torch.finfo(dtype)
    exponents = torch.empty(20_000, dtype=torch.float64)
    sizes = exponents.uniform_(math.log2(info.tiny), math.log2(info.max) - 0.01).exp2()
    near = [(torch.rand(20_000, dtype=torch.float64) * 2 - 1) * scale for scale in (1, 8, 100, 1e4)]
    return torch.cat([sizes, -sizes, *near, near[0] * 1e-3 + 1]).to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_within_a_few_units_of_the_last_place(name, dtype, device, strict):
    x, info = spread_over_all_magnitudes(dtype), torch.finfo(dtype)
    if name in ("sinh", "cosh"):  # they overflow early, as torch's vector code does
        x = x[(x.abs() - (89.25 if dtype is torch.float32 else 710.25)).abs() > 0.25]
    strided = torch.stack([x, x], 1).double()[:, 0]  # the C library, not torch's vector code
    expected = getattr(torch, name)(strided).to(dtype)
    actual = plain(getattr(torch, name)(eb.Tensor(x, device)))
    torch.testing.assert_close(actual, expected, rtol=4 * info.eps, atol=info.tiny, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_results_that_can_be_exact_are(dtype, device, strict):
    most = 10 if dtype is torch.float32 else 22
    n = torch.arange(most + 1, dtype=dtype)
    powers = torch.tensor([10.0**k for k in range(most + 1)], dtype=dtype)
    ours = eb.Tensor(n, device)
    assert_identical(10.0**ours, powers)
    assert_identical(eb.Tensor(powers, device).log10(), n)
    assert_identical(ours.exp2().log2(), n)
    assert_identical((-ours) ** 5.0, (-n.long()).pow(5).to(dtype))
    assert_identical(torch.hypot(ours * 5, ours * 12), n * 13)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_fmod_is_exact(dtype, device, strict):
    a, b = spread_over_all_magnitudes(dtype), spread_over_all_magnitudes(dtype).roll(7777)
    expected = torch.tensor(list(map(math.fmod, a.tolist(), b.tolist())), dtype=dtype)
    assert_identical(eb.Tensor(a, device).fmod(eb.Tensor(b, device)), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_half_value_converts_exactly(dtype, device):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    check_kernel(lambda x: x.float(), every, device=device, rtol=0, atol=0)
    finite = every.float()[every.isfinite()].sort().values
    ties = finite[:-1] / 2 + finite[1:] / 2
    around = torch.cat([ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0), finite * 1.001])
    check_kernel(lambda x: x.to(dtype), around, device=device, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
def test_fusing_changes_no_rounding(dtype, device):
    operands = torch.randn(3, 4096).to(dtype)
    check_kernel(
        lambda a, b, c: (a * b + c) * 0.1 - a * c, *operands, device=device, rtol=0, atol=0
    )
    assert eb.stats().launches == 1


def test_subnormals_are_kept_on_the_cpu():
    tiny = torch.tensor([1e-40, -3e-42, 1e-38] * 23)
    check_kernel(lambda x: [x * 0.5, x > 0, x.abs().log().floor()], tiny, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("count", [1, 67])
def test_minimum_over_minus_one_wraps(dtype, count, device, strict):
    lowest = torch.full((count,), torch.iinfo(dtype).min, dtype=dtype)
    a, b = eb.Tensor(lowest, device), eb.Tensor(torch.full_like(lowest, -1), device)
    assert_identical([a // b, a % b, a.fmod(b)], [lowest, lowest * 0, lowest * 0])


def test_any_nonzero_byte_is_true(device):
    flags = torch.tensor([0, 1, 2, 128] * 17, dtype=torch.uint8)
    check_kernel(lambda x: x.view(torch.bool).logical_not(), flags, device=device)
