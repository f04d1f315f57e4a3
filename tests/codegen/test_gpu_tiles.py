"""The stream, tiled products and flash attention."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

import eagerbackend as eb
from tests.codegen.test_contractions import gradients, whole
from tests.support import (
    assert_identical,
    assert_same,
    check_kernel,
    launches_of,
    require_device,
    run_python,
)


def test_uploads_and_reused_buffers_keep_their_order(gpu):
    total, results = eb.Tensor(torch.zeros(5), gpu), []
    for i in range(300):
        total += eb.Tensor(torch.full((5,), float(i)), gpu)
        results.append(total.elem if i % 3 else eb.Tensor(torch.ones(5), gpu))
    large = torch.arange(5 << 20, dtype=torch.int32)  # more than all staging memory
    assert_identical([total, eb.Tensor(large, gpu)], [torch.full((5,), 299 * 150.0), large])


def test_the_gpu_starts_before_a_long_program_is_read(gpu):
    x, turn = whole(20, 20), torch.eye(20).roll(1, 0)
    y, own = eb.Tensor(x, gpu), eb.Tensor(turn, gpu)
    for _ in range(100):
        y = (y @ own).neg()
    assert eb.stats().flush_reasons == {"head start": 2}
    assert_identical(y, x)
    assert eb.stats().launches == 100


def test_products_at_the_edges_of_their_tiles(gpu):
    for rows, depth, columns in ((16, 2, 17), (33, 16, 64), (65, 47, 31), (20, 30_000, 18)):
        a, b = whole(2, rows, depth), whole(2, columns, depth)
        check_kernel(lambda a, b: a @ b.mT, a, b, device=gpu, rtol=0, atol=0)


@pytest.mark.parametrize(("side", "rows"), [(64, 730), (128, 2900)])
def test_a_large_product_has_wide_tiles_and_an_epilogue(gpu, side, rows):
    rows = -(-rows * eb.parallel.get_device(gpu).target.multiprocessors // 128)
    operands = whole(rows, 21), whole(725, 21), whole(725)
    layer = lambda *operands: F.linear(*operands).relu()  # noqa: E731
    assert f"by tiles of {side}" in eb.explain(layer(*(eb.Tensor(x, gpu) for x in operands)))
    check_kernel(layer, *operands, device=gpu, rtol=0, atol=0)
    assert eb.stats().launches == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_aligned_factors_are_loaded_in_fours_in_every_layout(gpu, dtype):
    a, b = whole(772, 20).to(dtype), whole(20, 728).to(dtype)
    expected = (a.float() @ b.float()).to(dtype)
    for left, right in itertools.product(*((x, x.t().contiguous().t()) for x in (a, b))):
        with launches_of() as launches:
            assert_identical(eb.Tensor(left, gpu) @ eb.Tensor(right, gpu), expected)
        assert launches[0][0].has_factors_in_fours


def test_a_tiled_convolution_leaves_out_the_padding(gpu):
    x, weight = whole(2, 17, 6, 7).abs() + 1, whole(18, 17, 3, 3)
    convolve = lambda x, weight: F.conv2d(x, weight, padding=1)  # noqa: E731
    check_kernel(gradients(convolve), x, weight, device=gpu, rtol=0, atol=0)
    weight[3, 0, 0, 0] = math.inf
    check_kernel(convolve, x, weight, device=gpu, rtol=0, atol=0)


def causal(*operands):
    return F.scaled_dot_product_attention(*operands, is_causal=True, enable_gqa=True)


@pytest.mark.parametrize(("queries", "keys"), [(5, 40), (70, 33), (550, 550)])
def test_attention_with_grouped_heads(gpu, queries, keys):
    operands = torch.randn(2, 4, queries, 20), *torch.randn(2, 2, 2, keys, 20)
    exact = gradients(causal)(*(x.double() for x in operands))
    with eb.configure(strict=True):
        actual = gradients(causal)(*(eb.Tensor(x, gpu) for x in operands))
        assert_same(list(actual), [x.float() for x in exact])


@pytest.mark.long
def test_attention_stores_no_scores(gpu):
    operands = [eb.Tensor(x, gpu) for x in torch.randn(3, 1, 2, 2048, 16)]
    eb.reset_peak_memory()
    before = eb.memory_info(gpu).allocated
    with eb.configure(strict=True):
        eb.synchronize(*gradients(causal)(*operands))
    assert eb.memory_info(gpu).peak - before < 4 << 20


@pytest.mark.parametrize("length", [15, 16, 127, 128, 1000, 16_384])
def test_a_team_reduces_a_row_in_one_kernel(gpu, length):
    x = torch.randn(11, length)
    x[3, -1] = math.nan
    check_kernel(lambda x: F.layer_norm(x.softmax(1) * length, [length]), x, device=gpu)
    assert eb.stats().launches == 1
    check_kernel(lambda x: (x.sum(1), *x.max(1), x.sum()), whole(11, length), device=gpu)


@pytest.mark.long
def test_wide_kernels_compute_the_same():
    """They are for CUDA's tensors of over a billion elements, which cannot be run here."""
    require_device("vulkan")
    run_python(code="""
        import torch.nn.functional as F
        from eagerbackend._compiler import kernel_cache
        from eagerbackend._devices import registry
        from tests.support import check_kernel
        from tests.codegen.test_contractions import gradients, whole

        kernels, request = [], kernel_cache.request
        kernel_cache.request = lambda own, *rest: (kernels.extend(own), request(own, *rest))[1]
        gpu = registry.resolve("vulkan")
        gpu.target = gpu.target._replace(wide_from=1)
        for function in [
            lambda x: (x @ x.t()).softmax(1) + x.sum(1),
            lambda x: x[x.argmax(1) % 20].cumsum(1).sort(stable=True).values.roll(3, 1),
            lambda x: F.max_pool2d(F.conv2d(x[None], x[None, None, :3, :3], padding=1), 2),
        ]:
            check_kernel(gradients(function), whole(20, 33), device="vulkan", rtol=1e-4, atol=1e-4)
        check_kernel(F.scaled_dot_product_attention, *torch.randn(3, 1, 1, 40, 8), device="vulkan")
        assert kernels and all(kernel.is_wide for kernel in kernels)
    """, timeout=900)  # fmt: skip


def test_a_row_may_update_what_it_reads(gpu):
    def update(x, shift):
        y = x - x.sum(1, keepdim=True) + shift
        return y, shift.add_(1)

    check_kernel(update, whole(70, 300), whole(70, 1), device=gpu, rtol=0, atol=0)


@pytest.mark.parametrize("rows", [1, 3])
def test_a_matrix_times_a_few_vectors(gpu, rows):
    products = lambda x, w: (F.linear(x, w), x @ w.t().contiguous())  # noqa: E731
    check_kernel(products, whole(rows, 700), whole(90, 700), device=gpu, rtol=0, atol=0)


@pytest.mark.parametrize(
    "move",
    [
        lambda x: F.pad(x, (2, 30, -3, 1), value=-7.5),
        lambda x: F.pad(x, (-19, 4, 0, 0, 1, 0)),
        lambda x: F.pad(x, (3, 2, 0, 5), mode="reflect"),
        lambda x: F.pad(x, (25, 0, -2, 5), mode="replicate"),
        lambda x: x.roll((1, -40, 7), (0, 1, 2)),
    ],
)
def test_padding_and_rolling_fuse_into_their_readers(gpu, move):
    x = whole(3, 19, 11).transpose(1, 2)
    check_kernel(lambda x: (move(x) * 2).abs().contiguous(), x, device=gpu, rtol=0, atol=0)
    assert eb.stats().launches == 1
