"""A GPU's attention: parts, wide heads, skipped tiles and dropout."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F

import eagerbackend as eb
from tests.codegen.test_contractions import gradients
from tests.support import assert_identical, assert_same, check_kernel, launches_of, run_python

pytestmark = pytest.mark.filterwarnings("error:a kernel for the matrix units")
attend = functools.partial(F.scaled_dot_product_attention, enable_gqa=True)
CLOSE = {"rtol": 1e-4, "atol": 2e-5}


def operands_of(queries, keys, channels, heads=(4, 2), dtype=torch.float32):
    shapes = (heads[0], queries), (heads[1], keys), (heads[1], keys)
    return [torch.randn(1, *shape, channels).to(dtype) for shape in shapes]


def attention_kernels(launches):
    kernels = (kernel for kernel, _ in launches)
    return [k for k in kernels if k.contraction and k.contraction.op.startswith("attention")]


@pytest.mark.parametrize(("queries", "keys"), [(1, 300), (7, 1100), (600, 9)])
def test_long_sequences_are_shared_out(gpu, queries, keys):
    """Whole parts are masked, and so are all keys of the first head."""
    mask = torch.rand(1, 4, 1, keys) < 0.7
    mask[:, 0], mask[..., keys // 3 : keys * 2 // 3] = False, False

    def program(*operands):
        return gradients(functools.partial(attend, attn_mask=operands[3]))(*operands[:3])

    with launches_of() as launches:
        check_kernel(program, *operands_of(queries, keys, 24), mask, device=gpu, **CLOSE)
    assert any(kernel.split for kernel in attention_kernels(launches))


@pytest.mark.parametrize(("queries", "heads"), [(1, (8, 2)), (1, (16, 1)), (3, (8, 2))])
def test_generation_over_a_long_cache_fills_the_gpu(gpu, queries, heads):
    with launches_of() as launches:
        check_kernel(attend, *operands_of(queries, 8192, 64, heads), device=gpu, **CLOSE)
    assert launches[0][1] >= 64 and len(launches) <= 4


def test_grouped_heads_in_float64(gpu):
    program = gradients(functools.partial(attend, is_causal=True))
    check_kernel(program, *operands_of(20, 33, 8, dtype=torch.float64), device=gpu)


@pytest.mark.parametrize("channels", [160, 256, 512])
def test_wide_heads_store_no_scores(gpu, channels):
    with launches_of() as launches:
        check_kernel(gradients(attend), *operands_of(37, 45, channels), device=gpu, **CLOSE)
    assert len(attention_kernels(launches)) == 3


@pytest.mark.parametrize("p", [0, 0.25])
def test_a_masked_nan_spreads_as_far_as_in_torch(gpu, p):
    """Tiles are skipped only while all is finite."""

    def program(*operands):
        torch.manual_seed(1)
        *parts, grad = operands
        y = attend(*(x.requires_grad_() for x in parts), is_causal=True, dropout_p=p)
        return y, *torch.autograd.grad(y, parts, grad)

    for spoiled, row in (2, 550), (2, 100), (3, 3):
        operands = [*operands_of(560, 560, 8, (2, 2)), torch.randn(1, 2, 560, 8)]
        operands[spoiled][0, 1, row, 5] = math.nan
        check_kernel(program, *operands, device=gpu, **CLOSE)


def test_causal_attention_reads_no_masked_tile():
    """With an alarm that watches only the first row, a NaN among the masked values would show."""
    run_python(code="""
        from eagerbackend._ops.attention import _Kernels
        from tests.codegen.test_gpu_attention import assert_same, attend, operands_of

        alarms = _Kernels._alarms
        _Kernels._alarms = lambda self, value: alarms(self, value.narrow(2, 0, 1))
        operands = operands_of(128, 128, 8)
        expected = attend(*operands, is_causal=True)[:, :, :32]
        operands[2][:, :, 32:] = torch.nan
        assert_same(attend(*eb.to(operands, "vulkan"), is_causal=True)[:, :, :32], expected)
    """)  # fmt: skip


@pytest.mark.parametrize("kind", ["causal", "masked", "one query"])
def test_dropout_is_torchs_own_for_a_seed(gpu, kind):
    queries = 1 if kind == "one query" else 45
    mask = torch.rand(queries, 70) < 0.8
    mask[-1] = kind != "masked"

    def program(*operands):
        torch.manual_seed(3)
        options = {"is_causal": True} if kind == "causal" else {"attn_mask": operands[3]}
        found = gradients(functools.partial(attend, dropout_p=0.3, **options))(*operands[:3])
        return *found, torch.rand(3)

    with launches_of() as launches:
        check_kernel(program, *operands_of(queries, 70, 16), mask, device=gpu, **CLOSE)
    assert [k.contraction.attr.dropout for k in attention_kernels(launches)] == ["bits"] * 3


def test_dropout_in_kernels(gpu):
    """With values that are the identity, the result is the weights themselves."""
    query, key, _ = operands_of(96, 64, 64, (4, 4))
    operands = [query / 4, key, torch.eye(64).repeat(1, 4, 1, 1)]

    def dropped():
        return gradients(functools.partial(attend, dropout_p=0.25))(
            *(eb.Tensor(x, gpu) for x in operands)
        )

    with eb.configure(kernel_random=True, strict=True):
        torch.manual_seed(5)
        first, second = eb.to_torch(dropped()), eb.to_torch(dropped())
        torch.manual_seed(5)
        assert_identical(dropped(), first)
    assert not eb.stats().fallback_ops
    kept, other = (result[0].detach().ne(0).float() for result in (first, second))
    assert abs(kept.mean() - 0.75) < 0.01
    for moved in (other, *(kept.roll(1, dim) for dim in (1, 2, 3))):
        assert abs((kept * moved).mean() - 0.75**2) < 0.015

    def with_that_mask(query, key, value):
        return (query @ key.mT / 8).softmax(3) * kept / 0.75 @ value

    assert_same(first, gradients(with_that_mask)(*operands), **CLOSE)


def test_dropout_has_a_second_derivative(gpu):
    def program(*operands):
        torch.manual_seed(2)
        y = attend(*(x.requires_grad_() for x in operands), dropout_p=0.5, is_causal=True)
        (slope,) = torch.autograd.grad(y.square().sum(), operands[0], create_graph=True)
        return torch.autograd.grad(slope.square().sum(), operands)

    check_kernel(program, *operands_of(9, 9, 8), device=gpu, rtol=1e-3, atol=1e-3)


@pytest.mark.long
@pytest.mark.parametrize(("way", "matcher"), [("backend", 1), ("iree", 0), ("cuda", 1)])
def test_dropout_at_2048_tokens_takes_little_memory(way, matcher):
    code = f"""
        way = {way!r}
        if way == "backend":
            eb.set_backend("vulkan")
        else:
            eb.register_torch_devices(["vulkan"], name=way)
        eb.configure(strict=True)
        place = "cpu" if way == "backend" else way
        parts = [torch.randn(1, 1, 2048, 64).to(place).requires_grad_() for _ in range(3)]
        y = torch.nn.functional.scaled_dot_product_attention(*parts, None, 0.1, True)
        y.square().sum().backward()
        assert all(0 < x.grad.norm().item() < 1e4 for x in parts)
        assert eb.memory_info("vulkan").peak < 8 << 20, eb.memory_info("vulkan")
    """
    run_python(code=code, EAGERBACKEND_FAST_PATH=matcher)
