"""On a GPU, masks pick and put by kernels."""

import pytest
import torch

import eagerbackend as eb
from tests.support import assert_identical, check_kernel
from tests.test_contractions import whole

SHAPE = 3, 1501


def update(x, y, mask):
    x[mask] += y[mask] * 2
    return x, y.t()[mask.t()]


@pytest.mark.parametrize("share", [0.0, 1e-3, 0.3, 1.0])
def test_a_masked_update(gpu, share):
    mask = torch.rand(SHAPE) < share
    check_kernel(update, whole(*SHAPE), whole(*SHAPE), mask, device=gpu, rtol=0, atol=0)


def test_gradients(gpu):
    def gradients(x, y, mask):
        x, y = x.requires_grad_(), y.requires_grad_()
        total = sum(part.square().sum() for part in update(x.clone(), y, mask))
        return torch.autograd.grad(total, (x, y))

    operands = whole(*SHAPE), whole(*SHAPE), whole(*SHAPE) > 0
    ours = gradients(*(eb.Tensor(x, gpu) for x in operands))
    assert_identical(ours, gradients(*operands))


def test_what_is_left_to_torch(gpu):
    def program(x, mask):
        x[mask] = x[0, :1] + 1
        x.index_put_((mask,), x[mask], accumulate=True)
        x.t()[mask.t()] = x[mask]
        with pytest.raises(RuntimeError, match="shape mismatch"):
            x[mask] = x[mask][1:]
        with pytest.raises(RuntimeError, match="single memory location"):
            x[mask] = x.view(-1)[: int(mask.sum())]
        return x

    x, mask = whole(*SHAPE), whole(*SHAPE) > 0
    assert_identical(program(eb.Tensor(x, gpu), eb.Tensor(mask, gpu)), program(x, mask))
