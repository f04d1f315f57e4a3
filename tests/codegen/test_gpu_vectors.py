"""The kernels of large launches, in which a thread takes several neighbours at once."""

import math

import pytest
import torch
import torch.nn.functional as F

from eagerbackend._schedule import gpu_variants
from tests.codegen.test_contractions import gradients, whole
from tests.op_table import CASES, ordinary_operands
from tests.support import check_kernel

ROWS, COLUMNS = 264, 328


@pytest.fixture
def lanes(gpu, monkeypatch):
    """Those of each kernel that is planned."""
    seen, variant_of = [], gpu_variants.variant_of

    def noting(*given):
        seen.append((kernel := variant_of(*given)).lanes)
        return kernel

    monkeypatch.setattr(gpu_variants, "variant_of", noting)
    return seen


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_every_elementwise_op(gpu, lanes, dtype):
    cases = [case for case in CASES.values() if dtype in case.dtypes]
    for start in range(0, len(cases), 8):
        some = cases[start : start + 8]
        groups = [ordinary_operands(case, dtype, 1 << 16) for case in some]

        def run(*operands, some=some, groups=groups):
            flat = iter(operands)
            return [
                c.function(*(next(flat) for _ in xs)) for c, xs in zip(some, groups, strict=True)
            ]

        check_kernel(run, *(x for xs in groups for x in xs), device=gpu)
    assert lanes.count(1) < len(lanes) / 10


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64, torch.uint8])
def test_operands_that_are_no_aligned_vectors(gpu, lanes, dtype):
    def mixed(x, wide, turned, column, row):
        shifted, stepped = wide[:, 1 : COLUMNS + 1], wide[:, ::2]
        return x + shifted + stepped + turned.t() + column * row, x > shifted

    shapes = (ROWS, COLUMNS), (ROWS, 2 * COLUMNS), (COLUMNS, ROWS), (ROWS, 1), (COLUMNS,)
    check_kernel(mixed, *(whole(*s).abs().to(dtype) for s in shapes), device=gpu, rtol=0, atol=0)
    assert max(lanes) > 1


def test_stores_that_are_no_aligned_vectors(gpu, lanes):
    def update(x, wide, turned):
        wide[:, 1 : COLUMNS + 1] += x
        turned.t().mul_(x)
        return wide, turned

    operands = whole(ROWS, COLUMNS), whole(ROWS, 2 * COLUMNS), whole(COLUMNS, ROWS)
    check_kernel(update, *operands, device=gpu, rtol=0, atol=0)
    assert max(lanes) > 1


def test_positions_and_gathers(gpu, lanes):
    def program(x, rows, columns):
        return x.tril(3), x[rows] + x, x[:, columns] - x, F.pad(x, (3, 5)), x.roll(4, 1)

    indices = torch.randint(ROWS, (ROWS,)), torch.randint(COLUMNS, (COLUMNS,))
    check_kernel(program, whole(ROWS, COLUMNS), *indices, device=gpu, rtol=0, atol=0)
    assert max(lanes) > 1


@pytest.mark.parametrize(
    "shape", [(ROWS, COLUMNS), (20_000, 4), (3, 90_000), (9000, 24), (7, 61, 200)]
)
def test_reductions_along_and_across_memory(gpu, lanes, shape):
    def program(x):
        each = [(x.sum(dim), *x.max(dim), (x > 2).any(dim)) for dim in range(x.ndim)]
        return each, x.sum(), x.sum((0, -1)), x.double().amin(0)

    x = whole(*shape)
    check_kernel(program, x, device=gpu, rtol=0, atol=0)
    x[-1, -1] = math.nan
    check_kernel(program, x, device=gpu, rtol=0, atol=0)
    assert max(lanes) > 1


@pytest.mark.parametrize("dim", [0, 1])
def test_softmax_and_norms_with_gradients(gpu, lanes, dim):
    def program(x, weight):
        return F.layer_norm(x, [COLUMNS], weight).softmax(dim) * x

    operands = torch.randn(ROWS, COLUMNS), torch.randn(COLUMNS)
    check_kernel(gradients(program), *operands, device=gpu, rtol=1e-4, atol=1e-4)
    assert max(lanes) > 1
