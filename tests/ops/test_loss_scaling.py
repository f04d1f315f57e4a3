"""`GradScaler` leaves the gradients on a GPU."""

import copy
import math

import pytest
import torch
from torch import nn

import eagerbackend as eb
from tests.support import assert_same, check_kernel

UNSCALE = torch.ops.aten._amp_foreach_non_finite_check_and_unscale_


@pytest.mark.parametrize("odd", [1.0, math.nan, -math.inf])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_unscaling(gpu, odd, dtype):
    def unscale(a, b, found, inverse):
        UNSCALE([a, b.t(), a.new_empty(0)], found, inverse)
        return a, b, found

    a, b = (torch.randn(shape).mul(3000).to(dtype) for shape in (7, (5, 3)))
    b[3, 1] = odd
    check_kernel(unscale, a, b, torch.zeros(1), torch.tensor(0.3**13), device=gpu, rtol=0, atol=0)


def test_updating_the_scale(gpu):
    def history(scale, count, failures):
        update = torch.ops.aten._amp_update_scale_
        return [update(scale, count, x, 2.0, 0.5, 2).clone() for x in failures.unbind()], count

    count, failures = (
        torch.zeros((), dtype=torch.int32),
        torch.tensor([0.0, 0, 0, 0, 0, 1, 0, 0, 0]),
    )
    check_kernel(history, torch.tensor([2.0**126]), count, failures, device=gpu, rtol=0, atol=0)


def test_torch_judges_the_operands(gpu):
    grad, pair = eb.Tensor(torch.ones(3), gpu), eb.Tensor(torch.zeros(2), gpu)
    with pytest.raises(RuntimeError, match="found_inf must be a 1-element tensor"):
        UNSCALE([grad], pair, pair[0])


@pytest.mark.parametrize("fused", [False, True])
def test_scaled_training_reads_one_number_a_step(gpu, fused):
    def train(layer):
        optimizer = torch.optim.AdamW(layer.parameters(), fused=fused)
        scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        for size in 1.0, 2.0, math.inf, 3.0, 4.0:
            eb.reset_stats()
            optimizer.zero_grad()
            scaler.scale(layer(torch.full([5], size)).square().sum()).backward()
            scaler.step(optimizer)
            scaler.update()
        assert eb.stats().bytes_to_host <= 4
        return list(layer.parameters()), optimizer.state_dict()["state"], scaler.get_scale()

    layer = nn.Linear(5, 3)
    expected = train(copy.deepcopy(layer))
    with eb.backend(gpu), eb.configure(strict=True):
        assert_same(train(eb.to(layer, gpu)), expected)
