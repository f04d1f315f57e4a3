"""What a recorded call promises before it runs, and that deferring it changes no value."""

import itertools

import pytest
import torch

import eagerbackend as eb
from tests.planning import kernels_of, on_each_target, stand_in

pytestmark = [pytest.mark.quick, on_each_target]
DTYPES = torch.bool, torch.uint8, torch.int32, torch.bfloat16, torch.float32, torch.float64


@pytest.mark.parametrize("op", [torch.mul, torch.div, torch.lt])
def test_types_are_promoted(op, target):
    def pairs(*xs):
        return [(op(a, b), op(a, b[0]), op(a, 2.5)) for a, b in itertools.permutations(xs, 2)]

    assert kernels_of(pairs, *(torch.tensor([1, 3]).to(dtype) for dtype in DTYPES), target=target)


def test_results_follow_the_layout_of_their_operands(target):
    def sums(x):
        views = x, x.permute(2, 0, 1), x.transpose(0, 1), x[:1], x[:, :, ::6], x[0, 0, 0]
        return [a + b for a, b in itertools.product(views, repeat=2)]

    assert kernels_of(sums, torch.rand(6, 6, 6), target=target)


def test_a_pending_op_reads_the_values_of_its_time(target):
    def program(x):
        before, row = x * 2, x[1]
        x.t()[0].add_(1)
        between = row.sum()
        row.zero_()
        return before, between, x + 1

    assert kernels_of(program, torch.rand(4, 5), target=target)


def test_one_decision_serves_sizes_of_one_and_zero_rightly(target):
    def program(x, y):
        sizes = itertools.product((5, 1, 0, 3), (4, 1))
        return [(x[:rows, :columns] - y[:columns]).sum(0) for rows, columns in sizes]

    assert kernels_of(program, torch.rand(5, 4), torch.rand(4), target=target)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x + x[:, :2],
        lambda x: x[0].add_(x),
        lambda x: x.long().add_(0.5),
        lambda x: x[:1].expand(3, 4).add_(1),
        lambda x: x @ x,
        lambda x: x.sum(4),
        lambda x: x[torch.tensor([3])],
    ],
)
def test_a_mistake_raises_torchs_error_at_the_call(mistake, target):
    with pytest.raises((RuntimeError, IndexError)) as native:
        mistake(torch.ones(3, 4))
    pending = eb.Tensor(torch.zeros(3, 4), stand_in(target)) + 1
    with pytest.raises(native.type):
        mistake(pending)
    assert pending.tolist() == [[1] * 4] * 3
