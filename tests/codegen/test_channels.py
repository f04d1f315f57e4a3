"""Channels that interleave in memory are moved in whole vectors, and shuffled."""

import pytest
import torch
import torch.nn.functional as F

import eagerbackend as eb
from eagerbackend._core.kernel import DYNAMIC
from eagerbackend._devices import targets
from tests.codegen.test_contractions import whole
from tests.planning import CPU, kernels_of
from tests.support import check_kernel, run_python

ROWS, COLUMNS = 131, 133  # each row ends in a partial vector


def pixels(x, weight):
    inner = x[:, 1:]
    return inner * weight, inner.amax(-1), inner.permute(2, 0, 1).contiguous()


def some_channels(x):
    x[..., 0].mul_(2)
    y = x.clone()
    y[..., 1:3] = x[..., :2] + x[..., :1]
    return x, y


def check(channels, dtype):
    x, weight = (
        whole(ROWS, COLUMNS + 1, channels, dtype=dtype),
        whole(ROWS, COLUMNS, 1, dtype=dtype),
    )
    check_kernel(pixels, x, weight, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("channels", "dtype"),
    [(2, torch.float64), (3, torch.uint8), (3, torch.float32), (4, torch.int16), (3, torch.bool)],
)
def test_pixels(channels, dtype):
    check(channels, dtype)


@pytest.mark.parametrize("channels", [3, 11])
def test_the_other_channels_stay_as_they_are(channels):
    check_kernel(some_channels, whole(ROWS, COLUMNS, channels), rtol=0, atol=0)


def test_reductions_over_channels_and_beside_them():
    x = torch.randn(ROWS * COLUMNS, 3)
    x[:3] = torch.tensor([[-0.0] * 3, [1, torch.nan, 2], [torch.inf, 1, -torch.inf]])
    check_kernel(lambda x: (x.sum(1), x.amin(1), x.prod(1), x.softmax(1), *x.max(1)), x)
    check_kernel(lambda x: x.sum(1).signbit()[0], x)
    check_kernel(lambda x, w: (x * w).sum(1), whole(ROWS, COLUMNS, 3), whole(ROWS, COLUMNS, 1))


def test_a_plan_does_not_outlive_the_neighbourhood_of_its_channels():
    x = whole(4001, 9)
    ours = eb.Tensor(x)
    for i, j in (2, 3), (2, 4), (4, 3), (5, 6):
        assert torch.equal(eb.to_torch(ours[:, i] - 2 * ours[:, j]), x[:, i] - 2 * x[:, j])


@pytest.mark.skipif("avx512f" not in targets.host().features, reason="the other tests do that")
def test_with_avx2():
    run_python(code="""
        import torch
        from eagerbackend._devices import targets
        from tests.codegen.test_channels import check, check_kernel, some_channels, whole

        target = targets.named()["x86-64-v3"]
        targets.host = lambda: target
        check(3, torch.uint8), check(3, torch.float32)
        check_kernel(some_channels, whole(131, 133, 3), rtol=0, atol=0)
    """)  # fmt: skip


@pytest.mark.quick
def test_large_launches_know_their_channels():
    def channels(program, *operands):
        (kernel,) = kernels_of(program, *operands, target=CPU)
        return sorted(map(len, kernel.channels)), {access.strides[-1] for access in kernel.accesses}

    assert channels(torch.mul, whole(20_000, 3), whole(20_000, 1)) == ([3, 3], {1, 3})
    assert channels(torch.mul, *torch.randn(2, 2000, dtype=torch.complex64)) == ([2, 2, 2], {2})
    assert channels(lambda x: x[:, 0] + x[:, 1], whole(2000, 9)) == ([2], {1, DYNAMIC})
    assert channels(lambda x: x[:, 0] + x[:, 1], whole(20, 3)) == ([], {1, DYNAMIC})


def short_products(points, matrix, turns):
    mixed = torch.einsum("pc,dc->pd", points, matrix) + 1
    return points @ matrix.T, mixed, turns @ points[..., None], F.linear(points, matrix, matrix[0])


@pytest.mark.skipif(not targets.host().has_tiles, reason="torch computes them")
def test_products_over_channels():
    operands = whole(ROWS * COLUMNS, 3), whole(3, 3), whole(ROWS * COLUMNS, 3, 3)
    check_kernel(short_products, *operands, rtol=0, atol=0)
    assert not eb.stats().library_calls


@pytest.mark.quick
def test_a_product_over_channels_is_elementwise():
    (kernel,) = kernels_of(lambda x, m: (x @ m).relu(), whole(20_000, 3), whole(3, 3), target=CPU)
    assert kernel.contraction is None and len(kernel.channels) == 2


def test_bytes_of_floats_that_are_out_of_range():
    x = torch.tensor([-1.5, 255.9, 256, 2.0**31 - 128, -(2.0**31), 2.0**31 + 256, 1e30, torch.nan])
    check_kernel(lambda x: (x.byte(), (x.double() + 3).byte()), x.repeat(9))
