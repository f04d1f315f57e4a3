"""On a GPU, ops whose result has a size that depends on data are kernels but for one count."""

import math

import pytest
import torch

import eagerbackend as eb
from tests.codegen.test_contractions import whole
from tests.support import assert_identical, check_kernel

EXACTLY = {"rtol": 0, "atol": 0}


def sparse(*shape):
    x = torch.randn(shape).relu()
    return x.masked_fill(x > 2, math.nan)


@pytest.mark.parametrize("shape", [(), (0, 3), (7, 1501, 13), (300_001,), (1,)])
def test_nonzero(gpu, shape):
    def program(x):
        x = x.permute([*reversed(range(x.dim()))])
        sized = [x.nonzero_static(size=size, fill_value=-7) for size in (0, 5, x.numel() + 3)]
        return x.nonzero(), torch.where(x > 0), (x > 9).argwhere(), sized, x + 1

    x = sparse(*shape)
    if x.numel():
        check_kernel(program, x, device=gpu, **EXACTLY)
    assert_identical(program(eb.Tensor(x, gpu)), program(x))
    assert eb.Tensor(x, gpu).nonzero().stride() == x.nonzero().stride() or x.numel() < 2
    assert not eb.stats().fallback_ops


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
@pytest.mark.parametrize("most", [1, 4, 900])
def test_repeat_interleave(gpu, dtype, most):
    def program(x, repeats):
        y = x.requires_grad_().repeat_interleave(repeats, 0)
        return y, torch.repeat_interleave(repeats), torch.autograd.grad(y.sum(), x)

    repeats = torch.randint(most, (1003,), dtype=dtype)
    check_kernel(program, torch.randn(1003, 3), repeats, device=gpu, **EXACTLY)


def test_bad_repeats_get_torchs_errors(gpu):
    repeats = eb.Tensor(torch.tensor([2, 3, 1]), gpu)
    with pytest.raises(RuntimeError, match="negative"):
        torch.repeat_interleave(repeats - 2)
    with pytest.raises(RuntimeError, match="size"):
        torch.repeat_interleave(repeats, output_size=5)


def test_changing_counts_stop_compiling(gpu):
    with eb.configure(strict=True):
        for turn in range(24):
            if turn == 12:
                eb.reset_stats()
            x = torch.randn(600 + 37 * turn, 8)
            rows = (ours := eb.Tensor(x, gpu))[:, 0] > 0
            assert_identical(
                (ours[rows], rows.nonzero()), (x[x[:, 0] > 0], (x[:, 0] > 0).nonzero())
            )
    assert not eb.stats().compiles


def test_the_rarer_ways_to_index(gpu):
    def program(x, index, source):
        y = x.requires_grad_().t()
        results = y.take(index), y.put(index, source, True), y.index_fill(1, index[0] % 9 - 4, 2)
        return results, y.roll(77), torch.autograd.grad(sum(t.sum() for t in results), x)

    x, source = whole(2, 30, 70)
    check_kernel(program, x, torch.randint(-2100, 2100, (70, 30)), source, device=gpu, **EXACTLY)
    with pytest.raises(IndexError, match="tensor of 2100 elements"):
        eb.Tensor(x, gpu).take(torch.tensor([2100]))


def test_triangles(gpu):
    def make():
        shapes = (27, 27, -1), (5, 900, 3), (900, 5, -700), (4, 4, 9), (0, 3, 0)
        return [f(*shape) for f in (torch.tril_indices, torch.triu_indices) for shape in shapes]

    with eb.backend(gpu), eb.configure(strict=True):
        ours = make()
    assert_identical(ours, make())


def test_empty_results_and_comparisons_leave_their_operands_on_the_device(gpu):
    x = eb.Tensor(torch.randn(3000, 64), gpu) + 1
    (nowhere,) = torch.where(x[:, 0] > 99)
    assert (x[nowhere] @ x.t()).shape == (0, 3000)
    assert x.equal(x * 1) and x.allclose(x + 1e-9) and not (x.equal(x + 1) or x.allclose(x + 1))
    assert eb.stats().bytes_to_host < 100 and not eb.stats().fallback_ops
