"""Contractions of float16 and bfloat16, which CUDA gives to its matrix units."""

import math

import pytest
import torch
import torch.nn.functional as F

import eagerbackend as eb
from tests.codegen.test_contractions import gradients
from tests.support import assert_same, check_kernel

pytestmark = pytest.mark.filterwarnings("error:a kernel for the matrix units")
HALVES = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])


def small(*shape, dtype):
    """Their sums of products are exact in any order."""
    return torch.randint(-1, 2, shape).to(dtype)


@HALVES
@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [
        (16, 8, 24),
        (72, 200, 136),
        (67, 45, 130),
        (1544, 136, 1480),
        (1541, 37, 1483),
        (40, 9000, 48),
    ],
)
def test_products_in_every_layout(gpu, dtype, rows, depth, columns):
    a, b = small(rows, depth, dtype=dtype), small(depth, columns, dtype=dtype)
    expected = (a.float() @ b.float()).to(dtype)
    for left in (a, a.t().contiguous().t()):
        for right in (b, b.t().contiguous().t()):
            with eb.configure(strict=True):
                actual = eb.Tensor(left, gpu) @ eb.Tensor(right, gpu)
                assert_same(actual, expected, rtol=0, atol=0)


@HALVES
def test_batches_views_and_epilogues(gpu, dtype):
    def program(x, weight, bias):
        layer = F.linear(x, weight, bias).relu() + x[..., :1]
        return layer, x[:, :, 8:] @ x[:, :, :-8].mT, x[:, :, 1:] @ weight[:, 1:].t()

    operands = (small(*shape, dtype=dtype) for shape in ((3, 200, 72), (136, 72), (136,)))
    check_kernel(program, *operands, device=gpu, rtol=0, atol=0)


@HALVES
def test_convolutions_with_gradients(gpu, dtype):
    def program(x, weight, grad):
        x, weight = x.requires_grad_(), weight.requires_grad_()
        y = F.conv2d(x, weight, padding=1)
        return y, *torch.autograd.grad(y, (x, weight), grad)

    shapes = (2, 17, 6, 7), (18, 17, 3, 3), (2, 18, 6, 7)
    x, weight, grad = (small(*shape, dtype=dtype) for shape in shapes)
    check_kernel(program, x, weight, grad, device=gpu, rtol=0, atol=0)
    weight[3, 0, 0, 0] = math.inf
    operands = x.detach(), weight.detach(), grad.abs() + 1
    expected = program(*(x.float() for x in operands))[1].to(dtype)
    with eb.configure(strict=True):
        assert_same(program(*(eb.Tensor(x, gpu) for x in operands))[1], expected, rtol=0, atol=0)


@pytest.mark.long
@HALVES
@pytest.mark.parametrize(
    ("queries", "keys", "channels", "kind"),
    [
        (5, 40, 8, "plain"),
        (70, 133, 40, "masked"),
        (600, 600, 64, "causal"),
        (130, 70, 96, "causal"),
        (65, 200, 128, "plain"),
        (1, 300, 64, "plain"),
        (33, 50, 20, "causal"),
    ],
)
def test_attention_is_as_near_to_exact_as_torchs(gpu, dtype, queries, keys, channels, kind):
    mask = torch.rand(queries, keys) < 0.8
    mask[-1] = False

    def attend(*operands):
        own = eb.Tensor(mask, gpu) if isinstance(operands[0], eb.Tensor) else mask
        options = {"causal": {"is_causal": True}, "masked": {"attn_mask": own}}.get(kind, {})
        heads_first = (x.transpose(1, 2) for x in operands)
        return F.scaled_dot_product_attention(*heads_first, enable_gqa=True, **options)

    operands = torch.randn(2, queries, 4, channels), *torch.randn(2, 2, keys, 2, channels)
    operands = [x.to(dtype) for x in operands]
    exact = gradients(attend)(*(x.double() for x in operands))
    native = gradients(attend)(*(x.clone() for x in operands))
    with eb.configure(strict=True):
        actual = eb.to_torch(gradients(attend)(*(eb.Tensor(x, gpu) for x in operands)))
    for ours, torchs, true in zip(actual, native, exact, strict=True):
        assert (ours - true).norm() <= 1.5 * (torchs - true).norm()
        assert (ours - true).abs().max() <= 3 * (torchs - true).abs().max()


@HALVES
def test_an_embeddings_gradient_is_rounded_after_each_row_as_torchs_is(gpu, dtype):
    index, grad = torch.randint(7, (3, 150)), torch.randn(3, 150, 24).to(dtype)

    def backward(grad, index):
        return torch.ops.aten.embedding_dense_backward(grad, index, 9, 2, False)

    check_kernel(backward, grad, index, device=gpu, rtol=0, atol=0)
