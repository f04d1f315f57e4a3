"""Contractions of float16, bfloat16 and int8, on matrix units where the device has them."""

import math
import os

import pytest
import torch
import torch.nn.functional as F

import eagerbackend as eb
from tests.codegen.test_contractions import gradients
from tests.support import assert_same, check_kernel, launches_of

pytestmark = pytest.mark.filterwarnings("error:a kernel for the matrix units")
HALVES = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])


@pytest.fixture
def on_units(gpu, dtype):
    """Each contraction of the test runs on matrix units, if the device has some for the dtype."""
    with launches_of() as launches:
        yield
    name = {torch.float16: "f16", torch.bfloat16: "bf16", torch.int8: "i8"}[dtype]
    has_units = eb.parallel.get_device(gpu).target.unit_for(name) is not None
    forms = [kernel.matrix_form for kernel, _ in launches if kernel.contraction]
    assert has_units or not os.environ.get("TEST_MATRIX_UNITS")
    assert forms and all(forms) if has_units else not any(forms)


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
def test_products_in_every_layout(gpu, dtype, on_units, rows, depth, columns):
    a, b = small(rows, depth, dtype=dtype), small(depth, columns, dtype=dtype)
    expected = (a.float() @ b.float()).to(dtype)
    for left in (a, a.t().contiguous().t()):
        for right in (b, b.t().contiguous().t()):
            with eb.configure(strict=True):
                actual = eb.Tensor(left, gpu) @ eb.Tensor(right, gpu)
                assert_same(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.int8])
@pytest.mark.parametrize(("rows", "depth", "columns"), [(80, 2080, 144), (67, 45, 130)])
def test_products_of_bytes(gpu, dtype, on_units, rows, depth, columns):
    a, b = (torch.randint(-128, 128, (n, depth), dtype=dtype) for n in (rows, columns))
    a[0], b[0] = -128, -128
    for left, right in (a, b.t()), (a.t().contiguous().t(), b.t().contiguous()):
        with eb.configure(strict=True):
            actual = torch._int_mm(eb.Tensor(left, gpu), eb.Tensor(right, gpu))
            assert_same(actual, a.int() @ b.t().int())


@HALVES
def test_batches_views_and_epilogues(gpu, dtype, on_units):
    def program(x, weight, bias):
        layer = F.linear(x, weight, bias).relu() + x[..., :1]
        return layer, x[:, :, 8:] @ x[:, :, :-8].mT, x[:, :, 1:] @ weight[:, 1:].t()

    operands = (small(*shape, dtype=dtype) for shape in ((3, 200, 72), (136, 72), (136,)))
    check_kernel(program, *operands, device=gpu, rtol=0, atol=0)


@HALVES
@pytest.mark.parametrize("stride", [1, 2])
def test_convolutions_with_gradients(gpu, dtype, on_units, stride):
    def program(x, weight, grad):
        x, weight = x.requires_grad_(), weight.requires_grad_()
        y = F.conv2d(x, weight, padding=1, stride=stride)
        return y, *torch.autograd.grad(y, (x, weight), grad)

    shapes = (2, 17, 6 * stride, 7 * stride), (18, 17, 3, 3), (2, 18, 6, 7)
    x, weight, grad = (small(*shape, dtype=dtype) for shape in shapes)
    with launches_of() as launches:
        check_kernel(program, x, weight, grad, device=gpu, rtol=0, atol=0)
    assert sum(bool(kernel.contraction) for kernel, _ in launches) == 2 + stride**2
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
        (40, 70, 200, "plain"),
        (70, 90, 32, "dropout"),
        (270, 130, 8, "causal"),
    ],
)
def test_attention_is_as_near_to_exact_as_torchs(
    gpu, dtype, on_units, queries, keys, channels, kind
):
    """With dropout torch computes in float32, and rounds only its results."""
    mask = torch.rand(queries, keys) < 0.8
    mask[-1] = False

    def attend(*operands):
        own = eb.Tensor(mask, gpu) if isinstance(operands[0], eb.Tensor) else mask
        options = {"causal": {"is_causal": True}, "masked": {"attn_mask": own}}.get(kind, {})
        options |= {"dropout_p": 0.2} if kind == "dropout" else {}
        torch.manual_seed(1)
        heads_first = (x.transpose(1, 2) for x in operands)
        return F.scaled_dot_product_attention(*heads_first, enable_gqa=True, **options)

    operands = torch.randn(2, queries, 4, channels), *torch.randn(2, 2, keys, 2, channels)
    operands = [x.to(dtype) for x in operands]
    exact = gradients(attend)(*(x.double() for x in operands))
    native = gradients(attend)(*(x.clone() for x in operands))
    with eb.configure(strict=True):
        actual = eb.to_torch(gradients(attend)(*(eb.Tensor(x, gpu) for x in operands)))
    roundings = 2 if kind == "dropout" else 1
    for ours, torchs, true in zip(actual, native, exact, strict=True):
        assert (ours - true).norm() <= 1.5 * roundings * (torchs - true).norm()
        assert (ours - true).abs().max() <= 3 * roundings * (torchs - true).abs().max()


@HALVES
def test_an_embeddings_gradient_is_rounded_after_each_row_as_torchs_is(gpu, dtype):
    index, grad = torch.randint(7, (3, 150)), torch.randn(3, 150, 24).to(dtype)

    def backward(grad, index):
        return torch.ops.aten.embedding_dense_backward(grad, index, 9, 2, False)

    check_kernel(backward, grad, index, device=gpu, rtol=0, atol=0)
