"""The programs of `corner_cases`, and others of each kind."""

import functools
import itertools
import math

import pytest
import torch
import torch.nn.functional as F

import eagerbackend as eb
from eagerbackend._frontend.binding.stand_ins import StandIns
from tests.ops import corner_cases
from tests.ops.test_numerics import check_both_ways, with_gradients
from tests.support import assert_identical, assert_same, check_kernel, plain

CASES = {name[5:]: case for name, case in vars(corner_cases).items() if name.startswith("case_")}
INF, NAN = math.inf, math.nan
EDGES = [0.0, -0.0, 1.0, -2.5, 3.0, INF, -INF, NAN]


@pytest.mark.every_case
@pytest.mark.parametrize("name", CASES)
def test_case(name, device, strict):
    assert_same(CASES[name](lambda x: eb.to(x, device)), CASES[name](lambda x: x))
    is_torchs = device == "cpu" and name.startswith("bicubic")
    assert eb.stats().library_calls if is_torchs else eb.stats().compiled_ops


# Signs of zero, and where NaN goes


def check_parts(program, *operands, device):
    def parts(*operands):
        return [torch.view_as_real(x) if x.is_complex() else x for x in program(*operands)]

    found = plain(check_kernel(parts, *operands, device=device))
    for number, (ours, own) in enumerate(zip(found, parts(*operands), strict=True)):
        assert torch.equal(ours.signbit()[own == 0], own.signbit()[own == 0]), number


MIXED = {
    "sums": lambda z, w, x: [z + x, z - x, x - z, z - w, z - 2, 2 - z, 0 - z, z + 0.0, x - 1j],
    "alphas": lambda z, w, x: [z.sub(w, alpha=n) for n in (2, 0, 0.0, -2.5, 1 + 0j)],
    "products": lambda z, w, x: [z * x, z * 2, z * 0, x * 1j, z / x, z / 2, z / 0, x / z],
    "casts": lambda z, w, x: [1 - x.to(z.dtype), -x.to(z.dtype), x.to(z.dtype) * w.real],
    "updates": lambda z, w, x: [z.clone().sub_(x).neg_().mul_(2), *torch._foreach_sub([z, w], 1)],
    "totals": lambda z, w, x: [z.view(-1, 2).mean(1), z.view(-1, 2).sum(1), z[:0].mean()],
    "negations": lambda z, w, x: [-z, -z[::2], -z[:3], -z[0], -z[:1].expand(64)],
    "reals": lambda z, w, x: [x[:, None].sum(1), x[:, None].cumsum(1), x.relu() * w.real],
}


@pytest.mark.parametrize("name", MIXED)
def test_real_and_complex_operands_at_the_edges(name, device):
    a, b, c, d = torch.tensor([*itertools.product(EDGES, repeat=4)]).t().contiguous()
    check_parts(MIXED[name], torch.complex(a, b), torch.complex(c, d), c, device=device)


@pytest.mark.parametrize(("alpha", "beta"), [(INF, 1), (NAN, 2), (INF, 0)])
def test_sums_of_no_products(alpha, beta, device):
    def program(x, a):
        scales = {"alpha": alpha, "beta": beta}
        one = x[0].addmm(a[0], a[0].t(), **scales)
        return one, x.baddbmm(a, a.mT, **scales), x[0, 0].addmv(a[0], a[0, 0], **scales)

    x = torch.randn(2, 24, 24)
    x[0, 0, :2] = torch.tensor([NAN, -0.0])
    check_parts(program, x, torch.randn(2, 24, 0), device=device)


# Values without spread

NORMS = {
    "layer": lambda x: F.layer_norm(x, x.shape[1:]),
    "group": lambda x: F.group_norm(x[None], len(x))[0],
    "instance": lambda x: F.instance_norm(x[None])[0],
    "batch": lambda x: F.batch_norm(x.t().contiguous(), None, None, training=True).t(),
}


def flat_rows(length, dtype):
    levels = torch.tensor([100.1, 54321.1, 1.7e9 + 0.1, 1e15 / 3], dtype=torch.float64)
    return levels[:, None].repeat(1, length).to(dtype)


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize(
    ("length", "dtype"), [(70_001, torch.float32), (777, torch.float64), (777, torch.bfloat16)]
)
def test_equal_values_normalise_to_zero(name, length, dtype, device, strict):
    x = flat_rows(length, dtype)
    assert_identical(NORMS[name](eb.Tensor(x, device)), torch.zeros_like(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_equal_values_have_no_variance(dtype, device):
    moments = functools.partial(torch.std_mean, dim=1)
    check_kernel(moments, flat_rows(70_001, dtype), device=device, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["layer", "batch"])
def test_an_offset_costs_a_norm_only_the_rounding_of_its_mean(name, device, strict):
    x = torch.randn(3, 384).mul(64).round().div(64) * torch.tensor([[0], [1], [9]])
    x, grad = torch.cat([x, -x], 1), torch.randn(3, 768)  # so that the mean is the offset
    both = with_gradients(NORMS[name])
    found = both(eb.Tensor(x + 54321.125, device), eb.Tensor(grad, device))
    assert_same(found, both(x, grad), rtol=1e-5, atol=1e-4)


def test_a_long_norm_reads_its_input_three_times(gpu):
    check_kernel(NORMS["layer"], torch.randn(2, 300_000), device=gpu)
    assert eb.stats().launches <= 6


# Running totals


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_totals_never_step_back(dtype, gpu):
    p = (torch.randn(3, 4500, dtype=dtype) * 9).softmax(1)
    p[:, 100::2] = 0
    program = lambda p: (p.cumsum(1), (1 - p).cumprod(1), p.log().logcumsumexp(1))  # noqa: E731
    sums, products, logs = plain(check_kernel(program, p, device=gpu))
    for steps in (sums.diff(), -products.diff(), logs.diff()):
        assert (steps >= 0).all()
        assert not steps[:, 99::2].any()


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_the_cpus_log_sums_never_step_back(dtype):
    x = (torch.randn(9, 4500) * 20).to(dtype)
    assert (plain(check_kernel(lambda x: x.logcumsumexp(1), x)).diff() >= 0).all()


def test_long_totals_do_not_drift(gpu):
    def program(x):
        return x.cumsum(0), (x + 0.1).abs_().cumsum_(0), (1 + x * 1e-4).cumprod(0)

    check_kernel(program, torch.randn(70_001, 2), device=gpu)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_totals_leave_the_range_where_torchs_do(dtype, gpu):
    most = torch.finfo(dtype).max
    large = 2.0 ** (math.frexp(most)[1] - 8)

    def rows(neutral, stretches):
        ends = [], [-1.0], [0.0], [INF], [NAN]
        own = [[neutral] * 13 + stretch + end for stretch in stretches for end in ends]
        return torch.tensor([row + [neutral] * (48 - len(row)) for row in own], dtype=dtype)

    factors = rows(1, [[x] * n + [1 / x] * n for x in (large, 1 / large) for n in (2, 11)])
    terms = rows(0, [[most, most, -most], [-most, -most, most], [-most, 0, 0, most, most]])
    check_kernel(lambda x, y: (x.cumprod(1), y.cumsum(1)), factors, terms, device=gpu)


# Resizing and pooling


@pytest.mark.parametrize(
    ("mode", "factors"),
    [("bicubic", (1.1, 1.1)), ("bicubic", (1.1, 2)), ("bilinear", (1.1, 1.1)), ("linear", (1.1,))],
)
def test_factors_that_keep_a_size(mode, factors, gpu):
    x = torch.randn(1, 2, *(7, 9)[: len(factors)])
    resize = functools.partial(F.interpolate, scale_factor=factors, mode=mode)
    check_both_ways(resize, x, device=gpu)


@pytest.mark.parametrize("sizes", [(1,), (5, 1), (1, 1), (1, 4, 5), (4, 5, 1)])
def test_places_of_windows_in_the_padding(sizes, device):
    pool = getattr(F, f"max_pool{len(sizes)}d")
    program = functools.partial(pool, kernel_size=2, padding=1, dilation=2, return_indices=True)
    x = torch.randn(2, 3, *sizes)
    x[0] = -INF
    with eb.configure(strict=True):
        assert_identical(program(eb.Tensor(x, device)), program(x))


def test_a_window_in_the_padding_has_no_gradient(gpu, strict):
    x = eb.Tensor(torch.randn(1, 2, 6, 1), gpu).requires_grad_()
    F.max_pool2d(x, 2, 2, 1, 2).sum().backward()
    assert_identical(x.grad, torch.zeros(1, 2, 6, 1))


# Reasons

MASKED = {
    "rows": lambda x: x[x[:, 0] > 0],
    "columns": lambda x: x[:, x[0] > 0],
    "elements": lambda x: x[x > 0],
    "mixed": lambda x: x[x[:, 0] < INF, x.argmax(1)],
}


@pytest.mark.parametrize("name", MASKED)
def test_the_gradient_through_a_mask(name, gpu):
    def gradient(x):
        return torch.autograd.grad(MASKED[name](x.requires_grad_()).square().sum(), x)

    x = torch.randn(30, 50)
    check_kernel(gradient, x, device=gpu)


def test_a_resized_out_is_named_as_the_reason():
    x, out = eb.Tensor(torch.ones(7)), eb.Tensor(torch.ones(3))
    with pytest.warns(UserWarning, match="resized"):
        assert_same(torch.add(x, 1, out=out), torch.full([7], 2.0))
    assert eb.stats().fallback_reasons == {"aten.add.out": "out is resized"}


def test_stand_ins_that_fail_do_not_blame_the_call(monkeypatch):
    monkeypatch.setattr(StandIns, "tensors", lambda self: [torch.ones(2), torch.ones(3)])
    x = torch.ones(3, 1, 3, 1, 3, 1, dtype=torch.int16)
    assert_same(torch.lcm(eb.Tensor(x), x), x)
    assert "could not be tried on stand-in" in eb.stats().fallback_reasons["aten.lcm.default"]
