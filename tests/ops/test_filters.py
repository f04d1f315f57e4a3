"""Convolutions of a few channels, as image filters are."""

import math

import pytest
import torch
import torch.nn.functional as F

import eagerbackend as eb
from eagerbackend._devices import targets
from tests.codegen.test_contractions import gradients, whole
from tests.planning import CPU, kernels_of
from tests.support import check_kernel

needs_avx2 = pytest.mark.skipif(not targets.host().has_tiles, reason="torch takes them")


def image(channels, order=torch.channels_last, dtype=torch.float32):
    return whole(2, channels, 83, 131, dtype=dtype).contiguous(memory_format=order)


@needs_avx2
@pytest.mark.parametrize(
    ("channels", "weight", "settings"),
    [
        (3, (3, 1, 5, 5), {"groups": 3}),
        (3, (3, 1, 3, 3), {"groups": 3, "padding": 1}),
        (3, (3, 1, 1, 7), {"groups": 3, "padding": (0, 3)}),
        (1, (2, 1, 3, 3), {"stride": 2, "dilation": 2}),
        (2, (4, 1, 3, 2), {"groups": 2, "padding": 2}),
        (3, (3, 3, 3, 3), {"padding": 1}),
    ],
)
def test_in_either_layout(channels, weight, settings):
    for order in torch.channels_last, torch.contiguous_format:
        operands = image(channels, order), whole(*weight), whole(weight[0])
        check_kernel(lambda *given: F.conv2d(*given, **settings), *operands, rtol=0, atol=0)
    assert not eb.stats().library_calls


@needs_avx2
def test_other_types_a_signal_and_gradients():
    blur = gradients(lambda x, w: F.conv2d(x, w, padding=1, groups=3))
    check_kernel(blur, image(3), whole(3, 1, 3, 3), rtol=0, atol=0)
    signal, taps = whole(1, 2, 9001, dtype=torch.float64), whole(1, 2, 31, dtype=torch.float64)
    check_kernel(lambda x, w: F.conv1d(x, w, padding=15), signal, taps, rtol=0, atol=0)


@needs_avx2
def test_the_padding_is_left_out():
    weight = torch.ones(3, 1, 1, 3)
    weight[..., 0] = math.inf
    blurred = F.conv2d(eb.Tensor(image(3) + 3), eb.Tensor(weight), padding=(0, 1), groups=3)
    assert blurred[..., 0].isfinite().all() and blurred[..., 1:].isinf().all()


@pytest.mark.quick
def test_a_filter_runs_along_rows_with_what_follows_it():
    def edges(x, w):
        return F.conv2d(x, w).abs() ** 0.7

    (kernel,) = kernels_of(edges, whole(1, 1, 200, 300), whole(2, 1, 3, 3), target=CPU)
    assert kernel.contraction.attr.form == "rows"
