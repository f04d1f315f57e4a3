"""What ordinary training uses beside the common layers, with no fallback on a GPU."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import eagerbackend as eb
from tests.codegen.test_contractions import gradients, whole
from tests.support import assert_identical, assert_same, check_kernel


@pytest.mark.parametrize("length", [2, 63, 64, 65, 129, 4096, 4097, 300_001])
def test_running_sums(gpu, length):
    x = whole(2, length)
    check_kernel(lambda x: (x.cumsum(1), x.t().int().cumsum(0)), x, device=gpu, rtol=0, atol=0)


def test_a_running_sum_comes_back_from_overflow(gpu):
    x = torch.zeros(200)
    x[[3, 70, 130, 131]] = torch.tensor([1.0, 1, -1, -1]) * 2.0**127
    check_kernel(lambda x: x.cumsum(0), x, device=gpu, rtol=0, atol=0)


@pytest.mark.parametrize("length", [1, 2, 7, 32, 33, 1500])
def test_sorting_is_stable(gpu, length):
    x = whole(3, length)
    x[1, ::3], x[2, ::2], x[2, ::5] = math.nan, -0.0, -math.inf

    def sorts(x):
        down = x.t().sort(stable=True, dim=0, descending=True)
        return *x.sort(stable=True), *down, x[0].long().sort().values

    check_kernel(sorts, x, device=gpu, rtol=0, atol=0)


@pytest.mark.parametrize(("length", "k"), [(8, 2), (9, 9), (1000, 1), (1000, 50), (50_257, 5)])
def test_topk(gpu, length, k):
    x = torch.stack([torch.randperm(length) for _ in range(2)]).float() - 4
    check_kernel(lambda x: (*x.topk(k), *x.t().topk(k, 0, False)), x, device=gpu, rtol=0, atol=0)
    check_kernel(gradients(lambda x: x.topk(k).values), x, device=gpu, rtol=0, atol=0)


def test_topk_gives_ties_in_their_order(gpu, strict):
    found = eb.Tensor(torch.tensor([1, 5, 5, 0, 5, 7]), gpu).topk(3, sorted=False)
    assert_identical(tuple(found), (torch.tensor([7, 5, 5]), torch.tensor([5, 1, 2])))


@pytest.mark.parametrize(
    ("mode", "sides", "options"),
    [
        ("nearest", (5, 7), {"scale_factor": 2}),
        ("nearest", (3, 9, 4), {"size": (7, 4, 4)}),
        ("nearest-exact", (11,), {"scale_factor": 0.7}),
        ("linear", (11,), {"size": 30, "align_corners": True}),
        ("bilinear", (5, 7), {"scale_factor": 1.7}),
        ("bilinear", (9, 7), {"size": (4, 7)}),
        ("trilinear", (3, 4, 5), {"scale_factor": 2}),
        ("bicubic", (5, 7), {"size": (12, 3)}),
    ],
)
def test_interpolation(gpu, mode, sides, options):
    resize = gradients(lambda x: F.interpolate(x, mode=mode, **options))
    check_kernel(resize, torch.randn(2, 3, *sides), device=gpu)


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.LSTM(5, 8, 2, batch_first=True, bidirectional=True),
        lambda: nn.LSTM(5, 8, bias=False),
        lambda: nn.GRU(5, 8, 2),
    ],
)
def test_recurrent_layers(gpu, build):
    def run(layer, x):
        output, ends = layer(x)
        (output.square().sum() + sum(end.sum() for end in ends)).backward()
        with torch.inference_mode():
            again = layer(x)[0]
        return output, ends, again, [p.grad for p in layer.parameters()]

    layer, x = build(), torch.randn(3, 4, 5)
    expected = run(copy.deepcopy(layer), x)
    with eb.backend(gpu), eb.configure(strict=True):
        assert_same(run(*eb.to((layer, x), gpu)), expected)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.AdamW, {}),
        (torch.optim.Adam, {"weight_decay": 0.1, "amsgrad": True, "maximize": True}),
        (torch.optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        (torch.optim.SGD, {}),
    ],
)
def test_fused_optimizers(gpu, kind, options):
    def train(layer):
        optimizer = kind(layer.parameters(), lr=0.01, fused=True, **options)
        for _ in range(3):
            eb.reset_stats()
            optimizer.zero_grad()
            layer(torch.ones(5)).square().sum().backward()
            optimizer.step()
        assert eb.stats().bytes_to_host == 0
        return list(layer.parameters()), optimizer.state_dict()["state"]

    layer = nn.Linear(5, 3)
    expected = train(copy.deepcopy(layer))
    with eb.backend(gpu), eb.configure(strict=True):
        assert_same(train(eb.to(layer, gpu)), expected)
