"""Reductions, softmax and norms: values, gradients, accuracy and fusion."""

import math

import pytest
import torch
import torch.nn.functional as F

import eagerbackend as eb
from tests.support import assert_same, check_kernel, plain

REDUCTIONS = {
    "sum": lambda x, dim: x.sum(dim),
    "mean": lambda x, dim: x.mean(dim, keepdim=True),
    "nansum": lambda x, dim: x.nansum(dim),
    "amax": lambda x, dim: x.amax(dim),
    "min": lambda x, dim: tuple(x.min(dim)),
    "argmax": lambda x, dim: x.round().argmax(dim),
    "var": lambda x, dim: x.var(dim),
    "std": lambda x, dim: x.std(dim, correction=0),
    "any": lambda x, dim: (x > 2).any(dim),
    "all": lambda x, dim: (x > -2).all(dim),
    "count_nonzero": lambda x, dim: x.relu().count_nonzero(dim),
    "norm": lambda x, dim: torch.linalg.vector_norm(x, 2, dim),
    "logsumexp": lambda x, dim: x.logsumexp(dim),
    "softmax": lambda x, dim: x.softmax(dim),
    "log_softmax": lambda x, dim: x.log_softmax(dim),
}


@pytest.mark.parametrize("name", REDUCTIONS)
def test_along_each_dimension(name, device):
    """The larger shapes are reduced in parts. Float64 leaves no doubt about who rounded."""
    shapes = (5, 7, 19), (2, 70_001), (9_001, 20)
    operands = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
    operands[0][1, 2, 17], operands[0][3, 0, 0] = math.nan, math.inf

    def everywhere(*tensors):
        views = [*tensors, tensors[0].permute(2, 0, 1)]
        results = [REDUCTIONS[name](x, dim) for x in views for dim in range(x.dim())]
        eb.synchronize()
        return results

    check_kernel(everywhere, *operands, device=device)


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.uint8, torch.int8, torch.int64, torch.bfloat16]
)
def test_narrow_and_integer_types(dtype, device):
    x = torch.randint(0, 250, (6, 35)).to(dtype)
    check_kernel(lambda x: [x.sum(), x.sum(0), x.amin(1), *x.max(1), x.any(0)], x, device=device)


def test_empty_and_0d(device):
    empty, point = torch.zeros(0, 3), torch.tensor(2.5)
    check_kernel(lambda e: [e.sum(0), e.prod(), e.all(0), e.mean(0)], empty, device=device)
    check_kernel(lambda p: [p.sum(), p.softmax(0), *p.max(0), p.argmin()], point, device=device)
    with pytest.raises(IndexError):
        eb.Tensor(empty, device).amax(0)


@pytest.mark.parametrize("name", ["sum", "mean", "var", "norm"])
def test_as_accurate_as_native_on_16m_elements(name, device, strict):
    for x in (torch.full((1 << 24,), 0.1), torch.rand(1 << 24) + 100):
        truth = getattr(torch, name)(x.double()).item()
        ours, native = (getattr(torch, name)(t).item() for t in (eb.Tensor(x, device), x))
        assert abs(ours - truth) <= max(abs(native - truth), 1.3e-6 * truth, 1e-12)


NORMS = {
    "layer": lambda x, w, b: F.layer_norm(x.transpose(1, 2), [6], w, b),
    "group": lambda x, w, b: F.group_norm(x, 3, w, b),
    "batch": lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True),
    "batch_eval": lambda x, w, b: F.batch_norm(x, b.detach(), w.detach().exp(), w, b),
    "rms": lambda x, w, b: F.rms_norm(x.transpose(1, 2), [6], w) + b,
    "softmax": lambda x, w, b: (x * w[:, None] + b[:, None]).softmax(1),
    "log_softmax": lambda x, w, b: (x * w[:, None] + b[:, None]).log_softmax(2),
}


@pytest.mark.parametrize("name", NORMS)
def test_norms_forward_and_backward(name, device):
    def with_gradients(*operands):
        y = NORMS[name](*(t.requires_grad_() for t in operands))
        return y, torch.autograd.grad(y.sin().mean(), operands)

    check_kernel(with_gradients, torch.randn(4, 6, 19), *torch.randn(2, 6), device=device)


def test_batch_norm_updates_its_running_statistics(device):
    def twice(x, mean, variance):
        before = mean * 1
        ys = [F.batch_norm(x + i, mean, variance, training=True) for i in range(2)]
        return ys, mean, variance, before

    check_kernel(twice, torch.randn(4, 3, 5), torch.zeros(3), torch.ones(3), device=device)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: (x * 0.125 + w).softmax(-1) * 2,
        lambda x, w: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * w,
        lambda x, w: F.gelu(F.layer_norm(x + 1, [40], w, w)),
        lambda x, w: ((x - w) ** 2).sum(-1).sqrt(),
        lambda x, w: (x - x.mean(-1, keepdim=True)) / x.std(-1, keepdim=True),
    ],
)
def test_fused_with_elementwise_neighbours(function, device):
    check_kernel(function, torch.randn(3, 11, 40), torch.randn(40), device=device)
    assert eb.stats().launches == 1


def test_row_statistics_written_back_in_place(device):
    def program(x):
        x -= x.mean(1, keepdim=True)
        x /= x.abs().amax(0)
        x[:, 0] += x.sum(1)
        return x

    x = torch.randn(9, 21)
    assert_same(plain(program(eb.Tensor(x, device))), program(x))
    assert not eb.stats().fallback_ops
