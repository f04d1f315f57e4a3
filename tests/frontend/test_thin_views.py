"""A view costs what it holds, not what it spans, and an op's first call computes nothing large."""

import contextlib
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import eagerbackend as eb
from tests.support import assert_identical, assert_same, long_strides

aten = torch.ops.aten
LITTLE = 64 << 10


def mebibytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) >> 10


@contextlib.contextmanager
def growing_by_less_than(limit):
    Path("/proc/self/clear_refs").write_text("5")
    before = mebibytes("VmRSS")
    yield
    assert mebibytes("VmHWM") - before < limit


@pytest.fixture(scope="module")
def large():
    """256 MiB that are ones in their first columns. The other pages are never touched."""
    memory = torch.empty(64, 4096, 256)
    memory[:, :8] = 1
    return memory


ON_A_SLICE = {
    "pad": lambda x: F.pad(x, (0, 32)),
    "cat": lambda x: torch.cat([x, x]),
    "roll": lambda x: x.roll(1, 0),
    "repeat": lambda x: x.repeat(2, 2),
    "two elements": lambda x: x[::63, 0] + 1,
    "convolution": lambda x: F.conv1d(x[:, None], x[:2, None, :3]),
    "pooling": lambda x: F.avg_pool2d(x[None], 2),
}


@pytest.mark.parametrize("name", ON_A_SLICE)
def test_the_first_call_on_a_slice(name, large, device, strict):
    view = large[:, :8, 0]
    with eb.backend(device), growing_by_less_than(64):
        actual = eb.to_torch(ON_A_SLICE[name](view))
    assert eb.stats().bytes_to_device < LITTLE
    assert_same(actual, ON_A_SLICE[name](view))


@pytest.mark.parametrize("steps", [60, 128])
def test_stacking_time_steps(steps, device, strict):
    with eb.backend(device):
        states = torch.ones(32, steps, 512)
        states.sum().item()
        with growing_by_less_than(100):
            total = torch.stack([states[:, t] for t in range(steps)], 1).sum().item()
    assert total == states.numel()


def test_verifying_an_op_on_a_slice(large):
    with eb.backend("cpu"), eb.configure(verify=True), growing_by_less_than(64):
        assert (large[:, :8, :1].expand(64, 8, 3) + 1).sum().item() == 2 * 64 * 8 * 3
    assert eb.stats().compiled_ops == 2


def wide(*shape):
    """Torch's result for it is large, though it holds one row."""
    return torch.ones(shape[-1]).expand(shape)


def images():
    return wide(256, 64, 64, 64)


def convolution_gradients():
    settings = [1, 1], [1, 1], [1, 1], False, [0, 0], 1, [True] * 3
    return aten.convolution_backward(images(), images(), wide(64, 64, 3, 3), [64], *settings)[0]


LARGE_RESULTS = {
    "cat": lambda: torch.cat([wide(8192, 4096), wide(8000, 4096)]),
    "stack": lambda: torch.stack([wide(8192, 4096)] * 2),
    "repeat": lambda: torch.ones(4, 4).repeat(2048, 2048),
    "roll": lambda: wide(8192, 8192).roll(1, 0),
    "pad": lambda: F.pad(wide(8192, 8192), (1, 1)),
    "arange": lambda: torch.arange(1 << 25),
    "eye": lambda: torch.eye(8192),
    "glu": lambda: F.glu(wide(1 << 20, 128)),
    "convolution": lambda: F.conv2d(wide(2048, 3, 34, 34), torch.ones(32, 3, 3, 3)),
    "its gradients": convolution_gradients,
    "pooling": lambda: F.max_pool2d(wide(200, 100, 64, 64), 2, 1),
    "upsampling": lambda: F.interpolate(wide(200, 100, 32, 32), scale_factor=2),
    "group_norm": lambda: aten.native_group_norm(
        torch.ones(4096, 16, 1024), None, None, 4096, 16, 1024, 4, 1e-5
    )[0],
    "pixel_shuffle": lambda: F.pixel_shuffle(wide(4096, 16, 32, 32), 2),
    "unfold": lambda: F.unfold(wide(2048, 4, 32, 32), 3),
    "attention": lambda: F.scaled_dot_product_attention(*[wide(512, 4, 512, 64)] * 3),
}


@pytest.mark.parametrize("name", LARGE_RESULTS)
def test_recording_does_not_compute_a_large_result(name, strict):
    with eb.backend("cpu"):
        torch.ones(1).item()
        with growing_by_less_than(64):
            assert LARGE_RESULTS[name]().nbytes > 200 << 20


@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.conv2d(x, x[:9, :, :3, :3].contiguous(), stride=2),
        lambda x: F.avg_pool2d(x, 12),
        lambda x: torch.cat([x, x[:, :7]], 1),
        lambda x: F.pad(x, (1, -3)),
    ],
)
def test_a_small_call_gives_the_order_of_a_large_one(function, order, device, strict):
    x = torch.randn(40, 24, 12, 20).contiguous(memory_format=order)
    actual, expected = function(eb.to(x, device)), function(x)
    assert (actual.shape, long_strides(actual)) == (expected.shape, long_strides(expected))


@pytest.fixture
def matrix(gpu):
    """The same values natively and on the GPU."""
    values = torch.rand(512, 1024)
    both = values, eb.to(values, gpu)
    eb.reset_stats()
    return both


def moved():
    return eb.stats().bytes_to_device + eb.stats().bytes_to_host


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x.tolist(),
        lambda x: repr(x).split("(")[1],
        lambda x: eb.to_torch(x).tolist(),
        lambda x: torch.zeros(512).copy_(x).tolist(),
        lambda x: eb.to_torch(x[:, None].expand(512, 1000))[:, 7].tolist(),
    ],
)
def test_reading_a_column(read, matrix):
    expected, actual = (read(x[:, 3]) for x in matrix)
    assert actual == expected and moved() < LITTLE


@pytest.mark.parametrize("key", [(slice(None), 3), 7])
def test_a_fallback_on_part_of_a_tensor(key, matrix):
    def program(x):
        torch.manual_seed(0)
        found, part = torch.linalg.svdvals(x[key][None]), x[key]
        assert part.normal_() is part
        return found, x

    expected, actual = map(program, matrix)
    eb.synchronize()
    assert moved() < LITTLE
    assert_identical(actual, expected)


def test_the_gradient_through_a_fallback_on_a_column(matrix):
    for x in matrix:
        torch.linalg.svdvals(x.requires_grad_()[None, :, 3]).backward()
    assert_same(matrix[1].grad, matrix[0].grad)


def test_reading_a_conjugated_column(gpu):
    values = torch.rand(512, 256, dtype=torch.complex64)
    assert_identical(eb.to(values, gpu)[:, 3].conj(), values[:, 3].conj())


def test_writing_to_a_plain_column(matrix):
    expected, actual = torch.ones(512, 1024), torch.ones(512, 1024)
    for target, x in zip((expected, actual), matrix, strict=True):
        column = target[:, 2]
        assert column.add_(x[:, 3]) is column
    assert moved() < LITTLE and eb.stats().compiled_ops == 1
    assert_identical(actual, expected)
