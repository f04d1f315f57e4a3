"""Ops have rules on each target, which give native torch's dtypes, shapes and strides."""

import pytest
import torch
import torch.nn.functional as F

from tests.op_table import CASES, ordinary_operands
from tests.planning import CPU, kernels_of, on_each_gpu, on_each_target

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("target", [CPU, "vulkan"])
@pytest.mark.parametrize("name", CASES)
def test_an_elementwise_op_is_one_kernel(name, target):
    case = CASES[name]
    usual, other = (ordinary_operands(case, case.dtypes[i], 64) for i in (0, -1))
    most = 2 if name == "_prelu_kernel_backward" else 1  # one for each gradient
    assert 0 < len(kernels_of(case.function, *usual, target=target)) <= most
    assert kernels_of(case.function, *(x.view(8, 8).t() for x in other), target=target)


def with_gradient(function):
    def both(x):
        y = function(x.requires_grad_())
        return y.detach(), torch.autograd.grad(y, x, y.detach().cos())

    return both


EVERYWHERE = {
    "sum": lambda x: x.sum((0, 2)),
    "mean": lambda x: x.mean(-1, keepdim=True),
    "amax": lambda x: x.amax(1),
    "var": lambda x: x.var(1),
    "norm": lambda x: x.norm(dim=-1),
    "logsumexp": lambda x: x.logsumexp(2),
    "softmax": lambda x: x.softmax(-1),
    "log_softmax": lambda x: x.log_softmax(1),
    "layer_norm": lambda x: F.layer_norm(x, x.shape[-1:]),
    "rms_norm": lambda x: F.rms_norm(x, x.shape[-1:]),
    "matmul": lambda x: x @ x.mT,
    "attention": lambda x: F.scaled_dot_product_attention(x, x * 0.5, x + 1, is_causal=True),
    "cumsum": lambda x: x.cumsum(-1),
}
# The CPU leaves these to torch, at least at small sizes.
ON_A_GPU = {
    "batch_norm": lambda x: F.batch_norm(x, None, None, training=True),
    "group_norm": lambda x: F.group_norm(x, 2),
    "convolution": lambda x: F.conv2d(x, x[:, :, :3, :3].contiguous(), stride=2, padding=1),
    "max_pool": lambda x: F.max_pool2d(x, 2),
    "avg_pool": lambda x: F.avg_pool2d(x, 3, 2, 1),
    "adaptive_pool": lambda x: F.adaptive_avg_pool2d(x, 3),
    "interpolate": lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
    "pad": lambda x: F.pad(x, (1, 2)),
    "roll": lambda x: x.roll(3, -1),
    "flip": lambda x: x.flip(1),
    "cat": lambda x: torch.cat([x, x * 2], 1),
    "tril": lambda x: x.tril(),
    "topk": lambda x: x.topk(3).values,
    "gather": lambda x: x.gather(-1, x.argmax(-1, keepdim=True)),
}


@on_each_target
@pytest.mark.parametrize("name", EVERYWHERE)
def test_an_op_and_its_gradient(name, target):
    assert kernels_of(with_gradient(EVERYWHERE[name]), torch.randn(2, 4, 8, 16), target=target)


@on_each_gpu
@pytest.mark.parametrize("name", ON_A_GPU)
def test_an_op_and_its_gradient_stay_on_a_gpu(name, target):
    assert kernels_of(with_gradient(ON_A_GPU[name]), torch.randn(2, 4, 8, 16), target=target)
