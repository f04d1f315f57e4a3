"""Edges of range, precision and size: the programs of `numerics_cases`, and others of each kind."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F

import eagerbackend as eb
from eagerbackend._ir import trace
from tests.ops import numerics_cases
from tests.support import (
    assert_identical,
    assert_no_kernel_was_refused,
    assert_same,
    check_kernel,
)

CASES = {name[5:]: case for name, case in vars(numerics_cases).items() if name.startswith("case_")}
HALVES = pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)
aten = torch.ops.aten


def with_gradients(function):
    """The last operand is the gradient of the result."""

    def run(*operands):
        *inputs, grad = operands
        result = function(*(x.requires_grad_() for x in inputs))
        return result, torch.autograd.grad(result, inputs, grad)

    return run


def check_both_ways(function, *inputs, device):
    grad = torch.randn_like(function(*inputs))
    check_kernel(with_gradients(function), *inputs, grad, device=device)


@pytest.mark.parametrize("name", CASES)
def test_case(name, device):
    expected = CASES[name](lambda x: x)
    with eb.backend(device):
        assert_same(CASES[name](lambda x: eb.to(x, device)), expected)
    assert_no_kernel_was_refused()
    if device == "cpu" and name.startswith(("attention", "conv", "pool")):
        return  # torch's own kernels
    assert eb.stats().compiled_ops > 0
    assert set(eb.stats().fallback_ops) <= {"aten.randn.generator", "aten.rand.generator"}


# Numbers beside half types


@HALVES
def test_gradients_of_mean_losses_round_their_share_as_torch_does(half, device):
    def gradients(scale, x, y):
        return [
            aten.mse_loss_backward(scale, x, y, 1),
            aten.huber_loss_backward(scale, x, y, 1, 0.3),
            aten.smooth_l1_loss_backward(scale, x, y, 1, 0.3),
            aten.soft_margin_loss_backward(scale, x, y, 1),
            aten.binary_cross_entropy_backward(scale, x, y, None, 1),
        ]

    x, y = torch.rand(2, 3 << 17).to(half)
    check_kernel(gradients, torch.tensor(1024.0, dtype=half), x, y, device=device)


def test_parameters_of_losses_are_not_rounded(device):
    def losses(x, y):
        huber = F.huber_loss(x, y, reduction="none", delta=1e-8)
        return huber, aten.smooth_l1_loss_backward(x, x, y, 0, 70000.0)

    check_kernel(losses, *(torch.randn(2, 64) * 9000).half(), device=device)


def test_a_mean_does_not_round_its_input_to_its_dtype(device):
    x = torch.tensor([70000.0, -69000.0])
    check_kernel(lambda x: x.mean(dtype=torch.float16), x, device=device)


@HALVES
def test_operands_that_torch_takes_as_one_number(half, device):
    def results(x, count, divisor):
        repeated = divisor.expand(x.shape)
        return (
            [x * count, x / count, torch.div(x, repeated, rounding_mode="trunc"), x // repeated],
            [count * x, x / count.expand(x.shape)],  # here it rounds the count
        )

    x = torch.linspace(0.01, 300, 1024).to(half)[None]
    check_kernel(results, x, torch.tensor([[70000]]), torch.tensor([0.7]).to(half), device=device)


def test_a_tensor_without_dimensions_is_no_python_number(device):
    x = torch.rand(64).half()
    check_kernel(lambda x, s: torch.addcmul(x, x, s), x, torch.tensor(70000.0), device=device)


# Loops


def test_loops_inside_reductions(device):
    def reduced(x):
        return (x // 3e5).amax(1), (x % 3).softmax(1), torch.fmod(x, 7).var(1)

    check_kernel(reduced, torch.rand(4, 256, dtype=torch.float64) * 1e300, device=device)


def test_integer_loops_inside_reductions(device):
    def reduced(a, b):
        return torch.gcd(a, b).sum(1), (a**b).argmax(1)

    check_kernel(reduced, *torch.randint(2**62, (2, 4, 256)), device=device)


def test_many_loops_in_a_row(device):
    def chain(x):
        return functools.reduce(lambda x, _: torch.fmod(x * 1e300, 1.1), range(150), x)

    with eb.configure(strict=True):
        x = torch.rand(16, dtype=torch.float64)
        assert_identical(chain(eb.Tensor(x, device)), chain(x))


# Range


@pytest.mark.parametrize(
    ("scale", "offset"), [(1e37, 0), (1e36, 3e38), (1e-30, 0), (1, 1e6), (0, 1e20), (0, 0)]
)
def test_moments_have_the_range_of_float64(scale, offset, device):
    def moments(x):
        deviation, mean = torch.std_mean(x, 1)
        return deviation / (scale or 1), mean / (scale + offset or 1), x.var(1)

    check_kernel(moments, torch.randn(3, 100) * scale + offset, device=device)


@pytest.mark.parametrize(("step", "scale"), [(1, 1), (1, 1e20), (1, 1e37), (2, 1), (2, 1e30)])
def test_batch_norm_has_the_range_of_torch(step, scale, device):
    def normalise(x):
        return aten.native_batch_norm(x[..., ::step], None, None, None, None, True, 0.1, 1e-5)

    check_kernel(normalise, (torch.rand(8, 3, 20) + 1) * scale, device=device)


def test_layer_norm_has_the_range_of_torch(device):
    x = torch.randn(2, 4096) * torch.tensor([[1e17], [1e18]])
    check_kernel(lambda x: F.layer_norm(x, [4096]), x, device=device)


def test_a_running_sum_comes_back_from_overflow(gpu):
    check_kernel(lambda x: x.cumsum(0), torch.tensor([3e38, 3e38, -3e38, -2e38]), device=gpu)


def test_a_range_of_floats_rounds_only_its_results(gpu):
    bounds = -(2**25) - 1, 2**25, 2**22
    with eb.backend(gpu), eb.configure(strict=True):
        actual = torch.arange(*bounds, dtype=torch.float32)
    assert_same(actual, torch.arange(*bounds, dtype=torch.float32))


# Sizes


@pytest.mark.parametrize(
    ("inputs", "outputs"),
    [((1, 50000), (1, 44100)), ((1, 44100), (1, 70001)), ((7, 9), (10, 4)), ((5, 8, 3), (3, 2, 7))],
)
def test_adaptive_pooling(inputs, outputs, gpu):
    pool = F.adaptive_avg_pool2d if len(inputs) == 2 else F.adaptive_avg_pool3d
    check_both_ways(lambda x: pool(x, outputs), torch.randn(2, *inputs), device=gpu)


@pytest.mark.parametrize("pool", [F.avg_pool1d, F.max_pool1d])
@pytest.mark.parametrize(("taps", "stride"), [(100_000, 100_000), (299_999, 1)])
def test_wide_windows_take_linear_time(pool, taps, stride, gpu):
    check_both_ways(lambda x: pool(x, taps, stride), torch.randn(1, 300_000), device=gpu)


def test_a_reduction_of_more_points_than_a_gpu_counts(gpu, monkeypatch):
    monkeypatch.setattr(trace, "GPU_MOST_REDUCED", 100)
    check_kernel(lambda x: x.expand(2, 13, 23).sum((1, 2)), torch.randn(2, 1, 23), device=gpu)


# Terms that are skipped


@pytest.mark.parametrize("size", [2, 16])
def test_an_alpha_of_zero_skips_the_product_where_torch_does(size, gpu):
    def products(x, a):
        return x.baddbmm(a, a, alpha=0), x[0].addmm(a[0], a[0], alpha=0)

    x = torch.randn(2, size, size)
    check_kernel(products, x, x * math.nan, device=gpu)


@pytest.mark.parametrize("operand", range(4), ids=["query", "key", "value", "grad"])
@pytest.mark.parametrize("place", [10, 515])
def test_causal_attention_spreads_nan_as_torch_does(operand, place, gpu):
    operands = [torch.randn(1, 1, length, 8) for length in (520, 1030, 1030, 520)]
    operands[operand][0, 0, place, 0] = math.nan
    operands[1][:, :, 1024:] = operands[2][:, :, 1024:] = math.nan
    attention = functools.partial(F.scaled_dot_product_attention, is_causal=True)
    check_kernel(with_gradients(attention), *operands, device=gpu)


@pytest.mark.parametrize("convolve", [F.conv2d, F.conv_transpose2d])
@pytest.mark.parametrize("batch", [1, 2], ids=["torch", "onednn"])
@pytest.mark.parametrize("operand", range(3), ids=["input", "weight", "grad"])
def test_convolution_spreads_infinity_as_torch_does(operand, batch, convolve, gpu):
    function = functools.partial(convolve, stride=2, padding=1)
    operands = [torch.rand(batch, 2, 5, 5) + 1, torch.rand(2, 2, 3, 3) + 1]
    operands.append(torch.ones_like(function(*operands)))
    operands[operand][0, 0, 0, 0] = math.inf
    check_kernel(with_gradients(function), *operands, device=gpu)


@pytest.mark.parametrize(("stride", "dilation"), [(1, 3), (2, 3), (4, 2), (5, 1)])
def test_gradients_through_strides_and_dilations(stride, dilation, gpu):
    def layers(x, weight):
        return F.max_pool1d(F.conv1d(x, weight, None, stride, 2, dilation), 3, stride, 1, dilation)

    check_both_ways(layers, torch.randn(2, 2, 61), torch.randn(3, 2, 3), device=gpu)
