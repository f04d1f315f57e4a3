"""The options of `embedding`, and `embedding_bag`, on a GPU."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.codegen.test_contractions import gradients, whole
from tests.support import check_error, check_kernel


def of_table(function):
    return lambda table, *rest: gradients(lambda table: function(table, *rest))(table)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float16])
def test_embedding(gpu, dtype):
    @of_table
    def program(table, index):
        return F.embedding(index, table, 2, max_norm=1.5, norm_type=1.7, scale_grad_by_freq=True)

    check_kernel(program, torch.randn(11, 3, dtype=dtype), torch.randint(9, (5, 7)), device=gpu)


def test_only_picked_rows_are_renormalised(gpu):
    table, index = torch.randn(5, 11).t(), torch.tensor([3, -1, 3], dtype=torch.int32)
    check_kernel(lambda x, i: torch.embedding_renorm_(x, i, 1.0, 2.0), table, index, device=gpu)


@pytest.mark.parametrize("mode", ["sum", "max", "mean"])
@pytest.mark.parametrize("options", [{}, {"padding_idx": 3}, {"include_last_offset": True}])
def test_bags(gpu, mode, options):
    program = of_table(
        lambda table, *given: F.embedding_bag(
            given[0], table, given[1], None, 2, False, mode, **options
        )
    )
    index, offsets = torch.randint(9, (41,)), torch.tensor([0, 0, 1, 8, 8, 30, 41])
    index[0] = 3
    check_kernel(program, whole(5, 9).t(), index, offsets, device=gpu)


@pytest.mark.parametrize("mode", ["sum", "max", "mean"])
def test_bags_of_halves(gpu, mode):
    program = of_table(lambda table, index: F.embedding_bag(index, table, mode=mode))
    check_kernel(program, torch.randn(9, 5).half(), torch.randint(9, (7, 4)), device=gpu)


@pytest.mark.parametrize("shape", [(3, 5), (700, 7)])
def test_weighted_bags(gpu, shape):
    def program(table, weights, index):
        def bags(table, weights):
            return F.embedding_bag(
                index, table, None, mode="sum", per_sample_weights=weights, padding_idx=1
            )

        return gradients(bags)(table, weights)

    index = torch.randint(9, shape, dtype=torch.int32)
    check_kernel(program, whole(9, 3), whole(*shape), index, device=gpu)


@pytest.mark.parametrize("mode", ["sum", "max", "mean"])
def test_bags_of_what_is_not_finite_and_of_nothing(gpu, mode):
    def program(table, index, offsets):
        empty = F.embedding_bag(index[:0], table, offsets * 0, mode=mode)
        return F.embedding_bag(index, table, offsets, mode=mode, padding_idx=3), empty

    table = torch.tensor([[1.0], [math.nan], [-math.inf], [math.inf]])
    index, offsets = torch.tensor([0, 1, 1, 0, 2, 1, 3, 2, 3, 0]), torch.arange(0, 10, 2)
    check_kernel(program, table, index, offsets, device=gpu)


@pytest.mark.parametrize("index, offsets", [([1, 9], [0]), ([1, 2], [1]), ([1, 2], [0, 3])])
def test_errors_are_torchs(gpu, index, offsets):
    operands = torch.tensor(index), torch.ones(9, 3), torch.tensor(offsets)
    check_error(F.embedding_bag, *operands, device=gpu)
