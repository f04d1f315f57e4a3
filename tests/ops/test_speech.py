"""The CTC loss and weight normalisation on a GPU."""

import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from eagerbackend._schedule import sizing
from tests.codegen.test_contractions import gradients
from tests.planning import kernels_of
from tests.support import check_error, check_kernel

DURATIONS, COUNTS = [19, 11, 2, 7, 0], [5, 0, 3, 1, 0]  # the third is too short for its labels


@pytest.mark.parametrize("zero_infinity", [False, True])
@pytest.mark.parametrize("form", ["lists", "tensors", "joined"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_ctc_loss(gpu, form, zero_infinity, dtype):
    def program(x, targets, *lengths):
        def loss(x):
            scores, given = x.log_softmax(2).transpose(0, 1), lengths or (DURATIONS, COUNTS)
            return F.ctc_loss(scores, targets, *given, 3, "none", zero_infinity)

        return gradients(loss)(x)

    targets = torch.randint(3, (5, 6))
    if form == "joined":
        targets = torch.cat([row[:n] for row, n in zip(targets, COUNTS, strict=True)]).int()
    lengths = [] if form == "lists" else map(torch.tensor, (DURATIONS, COUNTS))
    check_kernel(program, torch.randn(5, 19, 4, dtype=dtype), targets, *lengths, device=gpu)


@pytest.mark.parametrize("count", [0, 2])
def test_ctc_loss_of_one_sample_with_impossible_classes(gpu, count):
    def program(x, targets):
        return gradients(lambda x: F.ctc_loss(x, targets, [5], [count]) + x.new_zeros(3))(x)

    x = torch.randn(5, 4).log_softmax(1)
    x[1, 3] = x[2, 1] = -math.inf
    check_kernel(program, x, torch.tensor([1, 2])[:count], device=gpu)


@pytest.mark.parametrize(
    "given", [([9], [2]), ([5], [3]), ([5], [-1]), ([5, 5], [2]), ([5], [2], 4)]
)
def test_errors_are_torchs(gpu, given):
    operands = torch.zeros(5, 1, 4), torch.tensor([[1, 2]])
    check_error(lambda x, targets: F.ctc_loss(x, targets, *given), *operands, device=gpu)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("shape, dim", [((5, 1, 1), 0), ((1, 1, 7), 2)])
def test_weight_norm(gpu, shape, dim, dtype):
    v, g = torch.randn(5, 3, 7, dtype=dtype), torch.randn(shape, dtype=dtype)
    v.select(dim, 1).zero_()
    check_kernel(gradients(lambda v, g: torch._weight_norm(v, g, dim)), v, g, device=gpu)


@pytest.mark.quick
def test_a_longer_recording_needs_no_new_plan(monkeypatch):
    def plan(steps):
        def program(x, targets):
            return gradients(lambda x: F.ctc_loss(x, targets, [steps] * 2, [3, 2], 0, "none"))(x)

        operands = torch.randn(steps, 2, 4).double(), torch.tensor([[1, 2, 3]] * 2)
        kernels_of(program, *operands, target="vulkan")

    plan(37)
    monkeypatch.setattr(sizing, "make_plan", planner := mock.Mock(wraps=sizing.make_plan))
    plan(85)
    assert not planner.called
