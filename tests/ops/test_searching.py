"""Bisection, distances and windows, at sizes that fill several vectors and threads."""

import math

import pytest
import torch
import torch.nn.functional as F

import eagerbackend as eb
from tests.codegen.test_contractions import whole
from tests.support import check_kernel


@pytest.mark.parametrize("length", [1, 15, 16, 300])
def test_places_in_a_sequence(device, length):
    def program(edges, x):
        batched = torch.searchsorted(edges, x, side="right", out_int32=True)
        return batched, torch.bucketize(x * 2, edges[0]), torch.searchsorted(edges[1], 0.5)

    edges, x = (whole(3, length) * 3).sort().values, torch.randn(3, 700).mul(4).round()
    edges[2], x[:, :3] = torch.randn(length), torch.tensor([math.nan, math.inf, -math.inf])
    check_kernel(program, edges, x, device=device)


def test_a_sorter_is_checked(device):
    edges, x = torch.randn(40), torch.randn(90)
    search = lambda edges, x, order: torch.searchsorted(edges, x, sorter=order)  # noqa: E731
    check_kernel(search, edges, x, edges.argsort(), device=device)
    with pytest.raises(RuntimeError, match="out of range"):
        search(*(eb.Tensor(t, device) for t in (edges, x, edges.argsort() + 1)))


@pytest.mark.parametrize("p", [1, 2, math.inf])
def test_distances(device, p):
    x = whole(300, 5)
    check_kernel(lambda x: (F.pdist(x, p), torch.cdist(x[:20], x[20:41], p)), x, device=device)


def test_windows(device):
    def program(x):
        columns = F.unfold(x * 2, (3, 2), dilation=(1, 2), padding=(1, 3), stride=(2, 1))
        return columns, *F.adaptive_max_pool2d(x, (5, 7), True), F.adaptive_max_pool2d(x, 1)

    x = whole(2, 3, 19, 37)
    x[0, 1, 4:6, 9] = math.nan
    check_kernel(program, x, device=device, rtol=0, atol=0)
