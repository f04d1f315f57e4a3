"""The layers that stand between convolutions are kernels on a CPU, in either layout."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import eagerbackend as eb
from tests.planning import CPU, kernels_of
from tests.support import SETTINGS, check_kernel

layouts = pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)


def with_gradients(layer):
    def program(x):
        vectors = [v.detach().requires_grad_() for v in (x, x[0, :, 0, 0], x[0, :, 1, 0])]
        y = layer(*vectors)
        return y, *torch.autograd.grad(y, vectors, y.detach().cos(), materialize_grads=True)

    return program


def images(layout, sides=(9, 37), channels=24):
    x = torch.randn(2, channels, *sides, generator=torch.Generator().manual_seed(0))
    return x.contiguous(memory_format=layout)


def check_without_torch(program, x, **tolerances):
    eb.reset_stats()
    check_kernel(program, x, **tolerances)
    assert not eb.stats().library_calls


LAYERS = {
    "max": lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True),
    "wide max": lambda x: F.max_pool2d(x, (5, 13), 1, (2, 6), return_indices=True),
    "mean": lambda x: F.avg_pool2d(x, 3, 3, 1, count_include_pad=False),
    "long mean": lambda x: F.avg_pool2d(x, (1, 24), None, (0, 12)),
    "adaptive": lambda x: F.adaptive_avg_pool2d(x, (3, 5)),
    "doubled": lambda x: F.interpolate(x, scale_factor=2),
    "nearest": lambda x: F.interpolate(x, (20, 50)),
    "bilinear": lambda x: F.interpolate(x, (20, 100), mode="bilinear"),
    "shrunk": lambda x: F.interpolate(x, (4, 11), mode="bilinear", align_corners=True),
    "padded": lambda x: F.pad(F.pad(x, (0, 1, 0, 1)), (1, 1, 1, 1), "reflect"),
    "joined": lambda x: torch.cat([*x.chunk(12, 1), x], 1),
    "shuffled": lambda x: F.pixel_shuffle(x, 2),
    "turned": lambda x: (x.contiguous() + 1, x.contiguous(memory_format=torch.channels_last) + 1),
}


@layouts
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_is_a_kernel(name, layout):
    x = images(layout)
    x[0, 1, 0, 0], x[1, 2, 4, 35:], x[1, 3, 5:, :4] = math.inf, math.nan, -math.inf
    check_without_torch(LAYERS[name], x)


@layouts
def test_gradients(layout):
    def layers(x, weight, bias):
        return F.interpolate(F.group_norm(x, 6, weight, bias), scale_factor=2)

    check_without_torch(with_gradients(layers), images(layout, (3, 5)), rtol=1e-4, atol=1e-4)


GRADIENTS = {
    "max": lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
    "max with gaps": lambda x: F.max_pool2d(x, (1, 2), 3),
    "mean": lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
    "overlapping mean": lambda x: F.avg_pool2d(x, (1, 4), (2, 1), (0, 1)),
    "adaptive": lambda x: F.adaptive_avg_pool2d(x, (3, 5)),
    "reflected": lambda x: F.pad(x, (2, 1, 0, 3), "reflect"),
    "replicated": lambda x: F.pad(x, (1, 3, 2, 0), "replicate"),
}


@layouts
@pytest.mark.parametrize("name", GRADIENTS)
def test_a_gradient_is_a_kernel(name, layout):
    check_without_torch(with_gradients(lambda x, *_: GRADIENTS[name](x)), images(layout))


def test_the_gradient_of_interpolation_where_torch_has_no_vectors():
    program = with_gradients(lambda x, *_: F.interpolate(x, (12, 20), mode="bilinear"))
    check_without_torch(program, images(torch.contiguous_format))


@layouts
def test_unread_indices_cost_nothing(layout):
    (kernel,) = kernels_of(lambda x: F.max_pool2d(x, 3, 2, 1), images(layout), target=CPU)
    assert len(kernel.stores) == 1


@settings(SETTINGS, max_examples=SETTINGS.max_examples // 3)
@given(st.data())
def test_any_window(data):
    def pair(low, high):
        return data.draw(st.tuples(*[st.integers(low, high)] * 2))

    taps, stride, dilation, extra = pair(1, 4), pair(1, 3), pair(1, 2), pair(0, 35)
    padding = [data.draw(st.integers(0, n // 2)) for n in taps]
    sides = [2 * n + more for n, more in zip(taps, extra, strict=True)]
    layout = data.draw(st.sampled_from([torch.contiguous_format, torch.channels_last]))
    dtype = data.draw(st.sampled_from([torch.float32, torch.float64, torch.bfloat16]))
    rounds_up = data.draw(st.booleans())

    def pools(x):
        largest = F.max_pool2d(x, taps, stride, padding, dilation, rounds_up, return_indices=True)
        return *largest, F.avg_pool2d(x, taps, stride, padding, rounds_up)

    check_without_torch(pools, images(layout, sides, 5).round().to(dtype))


@settings(SETTINGS, max_examples=SETTINGS.max_examples // 3)
@given(st.data())
def test_the_gradient_of_any_window(data):
    def pair(low, high):
        return data.draw(st.tuples(*[st.integers(low, high)] * 2))

    taps, stride, extra, rounds_up = pair(1, 3), pair(1, 3), pair(0, 35), data.draw(st.booleans())
    padding = [data.draw(st.integers(0, n // 2)) for n in taps]
    sides = [n + 1 + more for n, more in zip(taps, extra, strict=True)]
    layout = data.draw(st.sampled_from([torch.contiguous_format, torch.channels_last]))

    def pools(x, *_):
        largest = F.max_pool2d(x, taps, stride, padding, ceil_mode=rounds_up)
        return largest + F.avg_pool2d(x, taps, stride, padding, rounds_up)

    check_without_torch(with_gradients(pools), images(layout, sides, 5).round())
