"""The special functions: near the true values over their whole range, and as torch at its edges."""

import functools
import math

import mpmath as m
import pytest
import torch
from torch import special

import eagerbackend as eb
from tests.support import assert_no_kernel_was_refused, assert_same, check_kernel, plain

WIDTHS = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])


def exact_ndtri(p):
    tail = min(p, 1 - p)
    start = -m.sqrt(-2 * m.ln(2 * tail))
    return m.sign(0.5 - p) * m.findroot(lambda x: m.ln(m.ncdf(x) / tail), start)


def wave(x):
    return min(1, abs(x) ** -0.5)


# The true function, its range, and a size that errors are relative to if the value is smaller.
FUNCTIONS = {
    "gammaln": (lambda x: m.loggamma(x).real, (-300, 1e30), lambda x: 3 * (x < 0)),
    "digamma": (m.digamma, (-300, 1e30), lambda x: 1 + 3 * (x < 0)),
    "erfinv": (m.erfinv, (-1, 1), None),
    "ndtri": (exact_ndtri, (0, 1), None),
    "erfcx": (lambda x: m.erfc(x) * m.exp(x * x), (-2, 1e9), None),
    "log_ndtr": (lambda x: m.log1p(-m.ncdf(-x)) if x > 0 else m.ln(m.ncdf(x)), (-1e9, 2), None),
    "spherical_bessel_j0": (m.sinc, (-1e6, 1e6), None),
    "i0": (lambda x: m.besseli(0, x), (-80, 80), None),
    "i1": (lambda x: m.besseli(1, x), (-80, 80), None),
}
for n in (0, 1):
    FUNCTIONS |= {
        f"i{n}e": (lambda x, n=n: m.besseli(n, x) * m.exp(-abs(x)), (-1e9, 1e9), None),
        f"modified_bessel_k{n}": (functools.partial(m.besselk, n), (0, 80), None),
        f"scaled_modified_bessel_k{n}": (lambda x, n=n: m.besselk(n, x) * m.exp(x), (0, 1e9), None),
        f"bessel_j{n}": (functools.partial(m.besselj, n), (-1e9, 1e9), wave),
        f"bessel_y{n}": (functools.partial(m.bessely, n), (0, 1e9), wave),
    }
EDGES = [0.0, -0.0, 1.0, -1.0, 2.0, -2.0, 0.5, -0.5, -2.5, 3.0, 1e-30, -1e-30, 100.0, -100.0, 1e30]
EDGES += [-1e30, math.inf, -math.inf, math.nan]


def spread(low, high, dtype):
    sizes = 10 ** torch.cat([torch.rand(60) * 60 - 30, torch.rand(60) * 6 - 3]).double()
    near = torch.rand(80, dtype=torch.float64) * 10
    x = torch.cat([sizes, near, near / 10, 1 - sizes])
    x = torch.cat([x, -x[::2]]).to(dtype)
    return x[(low < x) & (x < high) & (x != x.round().clamp(max=0))]


@WIDTHS
@pytest.mark.parametrize("name", FUNCTIONS)
def test_near_the_true_value(name, dtype, device, strict):
    exact, ends, least = FUNCTIONS[name]
    x = spread(*ends, dtype)
    actual = plain(getattr(special, name)(eb.Tensor(x, device))).tolist()
    with m.workdps(40):
        for point, ours in zip(x.tolist(), actual, strict=True):
            true = exact(m.mpf(point))
            size = max(abs(true), least(point) if least else 0)
            assert abs(ours - true) <= 16 * torch.finfo(dtype).eps * size, point


@WIDTHS
@pytest.mark.parametrize("name", FUNCTIONS)
def test_as_torch_at_the_edges(name, dtype, device):
    """Torch's own J and Y have only six digits."""
    tolerances = {"rtol": 1e-5, "atol": 1e-5} if name.startswith("bessel") else {}
    x = torch.tensor(EDGES, dtype=dtype)
    check_kernel(getattr(special, name), x, device=device, **tolerances)


@WIDTHS
@pytest.mark.parametrize("n", [0, 1, 2, 3, 6])
def test_polygamma(n, dtype, device):
    x = torch.cat([torch.tensor(EDGES), torch.rand(200) * 40, torch.randn(50) * 4]).to(dtype)
    x = x if n else x[: len(EDGES) + 200]
    check_kernel(lambda x: (x.polygamma(n), x.clone().polygamma_(n)), x, device=device)


@WIDTHS
def test_zeta_and_frexp(dtype, device):
    s = torch.tensor([1.0, 0.5, 1.001, 2.0, 3.0, 2.5, 30.0, 200.0, math.nan], dtype=dtype)
    q = torch.tensor([*EDGES[:-4], 0.01, 7.3, -6.2, 1e4, math.nan], dtype=dtype)
    check_kernel(special.zeta, s[:, None], q, device=device)
    x = torch.tensor([*EDGES, 0.3, -1234.5], dtype=dtype)
    check_kernel(lambda x: (*x.frexp(),), x, device=device, rtol=0, atol=0)
    tiny = torch.finfo(dtype).tiny * torch.tensor([1, 0.3, -1e-6], dtype=dtype)
    check_kernel(lambda x: (*x.frexp(),), tiny, rtol=0, atol=0)


@WIDTHS
@pytest.mark.parametrize("name", [name for name in special.__all__ if "polynomial" in name])
def test_polynomials(name, dtype):
    x = torch.cat([torch.tensor([0, 1, -1, 0.5, math.nan]), torch.rand(40) * 3 - 1.5]).to(dtype)
    n = torch.tensor([-1, 0, 1, 2, 3.7, 5, 8, 9, 12, math.nan], dtype=dtype)
    function = getattr(special, name)
    rounding = 1e-4 if dtype is torch.float32 else 1e-12
    check_kernel(function, x[:, None], n, rtol=rounding, atol=rounding)


def test_a_gpu_leaves_high_degrees_to_torch(gpu):
    x, n = torch.rand(50) * 2 - 1, torch.arange(50.0)
    check_kernel(special.legendre_polynomial_p, x, n, device=gpu, rtol=1e-4, atol=1e-4)
    for degree in 100_000, n * 2000:
        ours = special.legendre_polynomial_p(eb.Tensor(x, gpu), degree)
        assert_same(ours, special.legendre_polynomial_p(x, degree))
    assert sum(eb.stats().fallback_ops.values()) == 2


def test_distributions_need_no_fallback(device):
    def fit(a, b, x):
        a, b, d = a.requires_grad_(), b.requires_grad_(), torch.distributions
        terms = [
            d.Gamma(a, b, validate_args=False).entropy(),
            d.Beta(a, b, validate_args=False).log_prob(x),
            d.StudentT(a, b, validate_args=False).log_prob(x),
            d.Normal(a, b, validate_args=False).icdf(x),
            special.multigammaln(a + 2, 3) + special.log_ndtr(b) + special.i0e(a).log(),
        ]
        return terms, torch.autograd.grad(sum(terms).sum(), (a, b))

    operands = torch.rand(3, 50) * 0.9 + 0.05
    expected = fit(*(x.clone() for x in operands))
    actual = fit(*(eb.Tensor(x, device) for x in operands))
    assert_same(actual, expected, rtol=1e-5, atol=1e-5)
    assert_no_kernel_was_refused()
    assert "there is no rule for it" not in eb.stats().fallback_reasons.values()
