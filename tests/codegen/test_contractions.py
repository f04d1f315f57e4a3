"""The CPU's products and attention: at the edges of their tiles, and in fusion.

Set PROPERTY_EXAMPLES for a long run with fresh seeds.
"""

import itertools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import eagerbackend as eb
from eagerbackend._devices import targets
from tests.support import SETTINGS, assert_identical, assert_same, check_kernel, plain, run_python

pytestmark = pytest.mark.skipif(not targets.host().has_tiles, reason="torch computes them")

EDGES = [1, 2, 3, 5, 6, 7, 8, 9, 15, 16, 17, 31, 48, 49, 63, 64, 65, 97, 130, 193, 257, 400]
SIZE = st.sampled_from(EDGES)
DEPTH = st.sampled_from([*EDGES, 513, 1025, 2100])
LAYOUTS = {
    "rows": lambda x: x,
    "columns": lambda x: x.mT.contiguous().mT,
    "inside": lambda x: F.pad(x, (3, 2, 1, 1), value=math.nan)[..., 1:-1, 3:-2],
    "every other": lambda x: torch.stack([x, x + math.nan], -1)[..., 0],
    "repeated": lambda x: x[..., :1, :].expand(x.shape),
}
LAYOUT = st.sampled_from(["rows", "columns", *LAYOUTS])


def whole(*shape, dtype=torch.float32):
    """Small whole numbers, whose sums are exact in any order."""
    return torch.randint(-2, 3, shape).to(dtype)


def with_layout(t):
    """`t` on the backend, with its strides and whatever lies between its elements."""
    flat = torch.empty(0, dtype=t.dtype).set_(t.untyped_storage())
    return eb.Tensor(flat).as_strided(t.shape, t.stride(), t.storage_offset())


def as_kernels(function, *operands):
    eb.reset_stats()
    with eb.configure(strict=True):
        result = plain(function(*map(with_layout, operands)))
    assert eb.stats().launches and not eb.stats().library_calls
    return result


def gradients(function):
    def run(*operands):
        y = function(*(t.requires_grad_() for t in operands))
        with eb.backend(None):
            slope = torch.arange(y.numel()).view(y.shape).remainder(3).sub(1).to(y.dtype)
        slope = eb.to(slope, eb.device_of(y)) if eb.device_of(y) else slope
        return y, *torch.autograd.grad(y, operands, slope)

    return run


def error(actual, exact):
    return (actual.double() - exact).square().mean().sqrt()


@settings(SETTINGS, max_examples=3 * SETTINGS.max_examples)
@given(st.sampled_from([(), (), (3,)]), SIZE, DEPTH, SIZE, LAYOUT, LAYOUT, st.booleans())
def test_products_at_any_size_and_strides(batch, rows, depth, columns, left, right, is_double):
    dtype = torch.float64 if is_double and left == "rows" else torch.float32
    a, b = whole(*batch, rows, depth, dtype=dtype), whole(*batch, depth, columns, dtype=dtype)
    a, b = LAYOUTS[left](a), LAYOUTS[right](b)
    assert_identical(as_kernels(torch.matmul, a, b), a @ b)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("layout", ["rows", "columns"])
def test_half_types_are_summed_in_float32(dtype, layout):
    for rows, depth, columns in ((1, 3001, 37), (8, 515, 130), (5, 17, 3), (130, 70, 7)):
        a, b = torch.rand(rows, depth).to(dtype), torch.rand(depth, columns).to(dtype)
        actual = as_kernels(torch.mm, a, LAYOUTS[layout](b))
        assert_same(actual, (a.double() @ b.double()).to(dtype))


@pytest.mark.parametrize("shape", [(1, 20_000, 50), (40, 3072, 96), (200, 5000, 70)])
@pytest.mark.parametrize("layout", ["rows", "columns"])
def test_sums_are_as_accurate_as_torchs(shape, layout):
    rows, depth, columns = shape
    a, b = torch.randn(rows, depth) + 0.3, LAYOUTS[layout](torch.randn(depth, columns) + 0.3)
    exact = a.double() @ b.double()
    floor = torch.finfo().eps * exact.abs().mean()
    assert error(as_kernels(torch.mm, a, b), exact) <= max(1.5 * error(a @ b, exact), floor)


@pytest.mark.parametrize("rows", [1, 7, 150])
@pytest.mark.parametrize("layout", ["rows", "columns"])
def test_nan_and_infinity_stay_in_their_rows_and_columns(rows, layout):
    a, b = whole(rows, 77), whole(77, 35)
    a[-1, 70], b[66, 34], b[3, 5] = math.inf, math.nan, -math.inf
    assert_identical(as_kernels(torch.mm, a, LAYOUTS[layout](b)), a @ b)


FUSED = {
    "bias and activation": lambda x, w, v: F.linear(x, w, v[0]).relu(),
    "scale and residual": lambda x, w, v: x + 0.5 * F.linear(x, w),
    "gate and up": lambda x, w, v: F.linear(x, w).relu() * F.linear(x, v),
    "in place": lambda x, w, v: F.linear(x, w).clamp_(-9, 9).to(torch.int32),
}


@pytest.mark.parametrize("name", FUSED)
@pytest.mark.parametrize("rows", [2, 75])
def test_what_follows_a_product_is_its_epilogue(name, rows):
    check_kernel(FUSED[name], whole(2, rows, 80), whole(80, 80), whole(80, 80), rtol=0, atol=0)
    assert eb.stats().launches == 1


def test_query_key_and_value_take_one_pass_and_their_heads_no_copy():
    def attend(x, *weights):
        heads = (F.linear(x, w).unflatten(2, (4, 16)).transpose(1, 2) for w in weights)
        return F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)

    check_kernel(attend, torch.randn(2, 9, 64), *torch.randn(3, 64, 64) / 8)
    assert eb.stats().launches == 2


def test_a_product_may_feed_and_overwrite_its_own_operands():
    def update(x, w):
        x += x @ w
        w.addmm_(x.t(), x, beta=2, alpha=-1)
        return torch.ones_like(x) @ w, x @ x.t(), x.copy_(x @ w.t()).t() + 1

    check_kernel(update, whole(70, 70) / 2, whole(70, 70).relu(), rtol=1e-6, atol=1)


def test_a_weight_is_never_read_stale():
    layer, x = eb.to(torch.nn.Linear(70, 70, bias=False), "cpu"), eb.Tensor(torch.ones(50, 70))
    changes = [
        lambda value: layer.weight.data.fill_(value),
        lambda value: layer.weight.detach().numpy().fill(value),
        lambda value: setattr(layer.weight, "data", torch.full((70, 70), value)),
    ]
    results = []
    for value, change in enumerate(changes * 2):
        change(float(value))
        results.append(layer(x))
    assert [y.unique().item() for y in results] == [70 * value for value in range(6)]


def test_new_sizes_need_no_new_kernels():
    w = eb.Tensor(whole(90, 70))
    for rows in (3, 40, *range(2, 300, 7)):
        x = whole(rows, 70)
        assert_identical(F.linear(eb.Tensor(x), w).neg(), -F.linear(x, plain(w)))
    assert eb.stats().compiles <= 2


def test_explain_shows_the_choice():
    x, w = eb.Tensor(torch.ones(2, 64)), eb.Tensor(torch.ones(64, 64))
    assert "by dots" in eb.explain(F.linear(x, w)) and "by panels" in eb.explain(w @ w)
    assert "Library call: aten.mm" in eb.explain(w.long() @ w.long())


def test_the_reference_device_runs_the_same_loops():
    def layers(x, w, k):
        y = F.conv2d(x, k, padding=1, groups=2) @ w
        return F.scaled_dot_product_attention(y, x, x, scale=0.01), x[0, 0, :2] @ w.t()

    check_kernel(layers, whole(1, 2, 20, 70), whole(70, 70), whole(2, 1, 3, 3), device="refbackend",
                 rtol=1e-4, atol=1e-4)  # fmt: skip


LENGTH = st.sampled_from([1, 2, 7, 9, 33, 64, 65, 127, 130, 257, 530])
MASKS = {
    "none": lambda queries, keys: {},
    "causal": lambda queries, keys: {"is_causal": True},
    "some rows empty": lambda queries, keys: {"attn_mask": torch.rand(queries, keys) < 2 / keys},
    "bias": lambda queries, keys: {"attn_mask": torch.randn(2, 1, 1, keys).double()},
}


def attention(options):
    def attend(*operands):
        device = eb.device_of(operands[0])
        own = {name: x for name, x in options.items() if not torch.is_tensor(x)}
        if (mask := options.get("attn_mask")) is not None:
            mask = mask.to(operands[0].dtype) if mask.is_floating_point() else mask
            own["attn_mask"] = eb.to(mask, device) if device else mask
        return F.scaled_dot_product_attention(*operands, enable_gqa=True, **own)

    return attend


@SETTINGS
@given(LENGTH, LENGTH, st.sampled_from([3, 16, 40, 72]), st.sampled_from([1, 3]),
       st.sampled_from(sorted(MASKS)))  # fmt: skip
def test_attention_and_its_gradients(queries, keys, channels, members, mask):
    torch.manual_seed(0)
    run = gradients(attention(MASKS[mask](queries, keys)))

    def draw():
        query = torch.randn(2, queries, 2 * members, channels).transpose(1, 2)
        operands = query, *torch.randn(2, 2, 2, keys, channels)
        exact, native = run(*(t.double() for t in operands)), run(*(t.clone() for t in operands))
        return zip(as_kernels(run, *operands), native, exact, strict=True)

    # Several, since the error of a handful of numbers is luck.
    for results in zip(*(draw() for _ in range(1 + 32 // min(queries, keys))), strict=True):
        ours, theirs, truth = map(torch.stack, zip(*results, strict=True))
        # With one key, a gradient is the difference of two roundings of the same sum.
        assert error(ours, truth) <= max(2 * error(theirs, truth), 1e-6 if keys == 1 else 2e-7)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_attention_in_other_types(dtype):
    operands = torch.randn(1, 4, 5, 24).to(dtype), *torch.randn(2, 1, 2, 300, 24).to(dtype)
    run = gradients(attention({}))
    exact = [t.to(dtype) for t in run(*(t.double().clone() for t in operands))]
    tolerance = {} if dtype is torch.float64 else {"rtol": 1.6e-2, "atol": 2e-3}
    assert_same(list(as_kernels(run, *operands)), exact, **tolerance)


@pytest.mark.parametrize("spoiled", range(3))
@pytest.mark.parametrize("place", [100, 550])
def test_causal_attention_spreads_nan_as_far_as_torchs(spoiled, place):
    operands = list(torch.randn(3, 1, 2, 600, 16))
    operands[spoiled][0, 1, place, 3] = math.nan
    run = gradients(attention({"is_causal": True}))
    expected = run(*(t.clone() for t in operands))
    assert_same(as_kernels(run, *operands), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("rows", [1, 3, 8, 20])
def test_a_long_product_keeps_its_small_terms(rows):
    a, b = torch.full((500_003, rows), 0.7), torch.full((500_003, 5), 0.7) * torch.arange(1, 6)
    found = as_kernels(lambda a, b: a.t() @ b, a, b)
    torch.testing.assert_close(found, (a.double().t() @ b.double()).float(), rtol=2e-5, atol=0)


@pytest.mark.long
def test_the_tiles_for_avx2():
    """They are narrower, and this processor may never ask for them."""
    run_python(code="""
        import torch.nn.functional as F
        from eagerbackend._devices import targets
        from tests.support import check_kernel
        from tests.codegen.test_contractions import gradients, whole

        target = targets.named()["x86-64-v3"]
        targets.host = lambda: target
        convolution = lambda **options: lambda x, w: F.conv2d(x, w, **options)
        for function, *shapes in [
            (F.linear, (3, 77), (45, 77)),
            (F.linear, (131, 530), (51, 530)),
            (torch.mm, (2, 77), (77, 45)),
            (convolution(padding=1, groups=19), (2, 19, 9, 21), (19, 1, 3, 3)),
            (convolution(padding=1), (2, 19, 9, 21), (45, 19, 3, 3)),
            (convolution(padding=2, stride=2), (2, 5, 9, 21), (19, 5, 5, 3)),
            (convolution(padding=1, stride=2, groups=5), (2, 20, 9, 21), (20, 4, 3, 3)),
        ]:
            check_kernel(gradients(function), *(whole(*s) for s in shapes), rtol=0, atol=0)
        check_kernel(gradients(F.scaled_dot_product_attention), *torch.randn(3, 1, 2, 70, 20))
        assert not eb.stats().library_calls and eb.devices()[0].target is target
    """)  # fmt: skip


@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(5, 70, 90), (4000, 8, 8), (300, 2100, 600)]
)
def test_products_of_expanded_operands(rows, depth, columns):
    """Such as the gradient of a sum. Tiles are sized for the rows that the rule has counted."""
    a, b = (
        torch.randint(-2, 3, (rows, depth)).float(),
        torch.randint(-2, 3, (depth, columns)).float(),
    )
    parts = [np.s_[:, :], np.s_[:1, :], np.s_[:1, :1]]
    for left, right in itertools.product(parts, [*parts[:2], np.s_[:, :1]]):

        def product(a, b, left=left, right=right):
            return a[left].expand_as(a) @ b[right].expand_as(b)

        check_kernel(product, a, b, rtol=0, atol=0)
