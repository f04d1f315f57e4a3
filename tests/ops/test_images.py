"""Sampling, resizing, folding and unpooling on a GPU, with their gradients."""

import math

import pytest
import torch
import torch.nn.functional as F

import eagerbackend as eb
from tests.codegen.test_contractions import gradients, whole
from tests.support import assert_same, check_error, check_kernel


def sampling(mode="bilinear", padding="zeros", aligns=False):
    return lambda x, grid: F.grid_sample(x, grid, mode, padding, aligns)


@pytest.mark.parametrize(
    "mode, sides, padding, aligns",
    [
        ("nearest", (5, 7), "border", False),
        ("bicubic", (5, 7), "reflection", False),
        ("bicubic", (5, 7), "zeros", True),
        ("bilinear", (5, 7), "border", False),
        ("bilinear", (5, 7), "reflection", True),
        ("bilinear", (3, 1, 5), "reflection", True),
        ("nearest", (3, 4, 5), "zeros", False),
    ],
)
def test_grid_sample(gpu, mode, sides, padding, aligns):
    x, grid = torch.randn(2, *sides, 3).movedim(-1, 1), torch.randn(2, *sides[::-1], len(sides))
    grid.view(-1)[:6] = torch.tensor([-1, 1, 0, 0.5, 7.25, -3])
    # The gradient by the grid is a difference of inputs, times their number.
    run = gradients(sampling(mode, padding, aligns))
    check_kernel(run, x, grid, device=gpu, rtol=1e-5, atol=5e-5)


@pytest.mark.parametrize("padding", ["zeros", "border"])
@pytest.mark.parametrize("sides", [(5, 7), (3, 4, 5)])
def test_grid_sample_of_what_is_not_finite(gpu, sides, padding):
    x, grid = torch.randn(1, 2, *sides), torch.randn(1, *sides, len(sides))
    x.view(-1)[0], grid.view(-1)[[0, 7, 14]] = math.inf, torch.tensor([math.nan, math.inf, -1e30])
    check_kernel(sampling(padding=padding), x, grid, device=gpu)


def test_a_large_warp(gpu):
    def warp(x, theta):
        return F.grid_sample(x, F.affine_grid(theta, (1, 3, 65, 33), True), align_corners=True)

    theta = torch.tensor([[[0.5, 0.25, 0.0], [-0.25, 1.5, 0.125]]])  # so that all is exact
    check_kernel(gradients(warp), whole(1, 3, 9, 17), theta, device=gpu)


@pytest.mark.parametrize("size", [(2, 1, 5, 7), (2, 1, 3, 1, 4)])
def test_affine_grid(gpu, size):
    theta = torch.randn(2, len(size) - 2, len(size) - 1)
    check_kernel(gradients(lambda x: F.affine_grid(x, size, False)), theta, device=gpu)


def test_grid_sample_computes_halves_in_float32(gpu, strict):
    x, grid = torch.randn(2, 3, 5, 7).half(), torch.randn(2, 4, 3, 2).half()
    expected = gradients(sampling())(x.float(), grid.float())
    assert_same(gradients(sampling())(*eb.to((x, grid), gpu)), [y.half() for y in expected])


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize(
    "options",
    [
        {"size": (31, 9)},
        {"size": (5, 40), "align_corners": True},
        {"size": (7, 4)},
        {"scale_factor": (0.37, 1.02)},
        {"size": (1, 2)},
    ],
)
def test_antialiased_resizing(gpu, mode, options):
    def resize(x):
        return F.interpolate(x, mode=mode, antialias=True, **options)

    x = torch.randn(2, 31, 23, 3).movedim(-1, 1)
    check_kernel(gradients(resize), x, device=gpu)
    x[0, 0, 9, 9] = math.nan
    check_kernel(resize, x.contiguous(), device=gpu)


@pytest.mark.parametrize(
    "batch, settings", [((), (2, 1, 0, 2)), ((2,), ((3, 2), (1, 2), (1, 2), (2, 1)))]
)
def test_fold(gpu, batch, settings):
    columns = F.unfold(whole(*batch, 3, 9, 7), *settings).mT.contiguous().mT
    for dtype in torch.float32, torch.bfloat16:
        fold = gradients(lambda x: F.fold(x, (9, 7), *settings))
        check_kernel(fold, columns.to(dtype), device=gpu)


@pytest.mark.parametrize("sides", [(9,), (3, 7, 5), (7, 9), (133, 131)])
def test_max_unpool(gpu, sides):
    pool, unpool = (getattr(F, f"max_{name}{len(sides)}d") for name in ("pool", "unpool"))

    def program(x):
        return unpool(*pool(x, 3, 2, return_indices=True), 3, 2, output_size=sides)

    check_kernel(gradients(program), torch.randn(2, *sides, 3).movedim(-1, 1), device=gpu)


def test_empty_batches(gpu, strict):
    x, grid = eb.to((torch.zeros(0, 4, 3, 3), torch.zeros(0, 2, 5, 2)), gpu)
    assert sampling()(x, grid).shape == (0, 4, 2, 5)
    assert F.interpolate(x, 2, mode="bilinear", antialias=True).shape == (0, 4, 2, 2)
    assert F.fold(x.flatten(2), 4, 2).shape == (0, 1, 4, 4)


def test_errors_are_torchs(gpu):
    x = torch.ones(2, 4, 9, 9)
    check_error(sampling(), x, torch.ones(3, 5, 5, 2), device=gpu)
    check_error(sampling(), x, torch.ones(2, 5, 5, 3), device=gpu)
    check_error(lambda x: F.fold(x.flatten(2), 9, 2), x, device=gpu)
    check_error(lambda x: F.max_unpool2d(x, x.long() * 324, 2), x, device=gpu)
    check_error(lambda x: F.affine_grid(x[0, :, :2, :3], (3, 1, 5, 5), False), x, device=gpu)


@pytest.mark.parametrize("sides", [(7,), (7, 5), (4, 5, 3)])
def test_the_gradient_of_adaptive_max_pooling(gpu, sides):
    pool = gradients(lambda x: getattr(F, f"adaptive_max_pool{len(sides)}d")(x, 3))
    check_kernel(pool, torch.randn(2, *sides, 3).movedim(-1, 1), device=gpu)


@pytest.mark.parametrize("p", [0, 0.5, 1, 2, 3, math.inf])
def test_the_gradient_of_distances(gpu, p):
    x, y = torch.randn(2, 5, 3), torch.randn(7, 3)
    y[0], y[1, 0] = x[0, 0], x[1, 1, 0]
    check_kernel(gradients(lambda x, y: torch.cdist(x, y, p)), x, y, device=gpu)
