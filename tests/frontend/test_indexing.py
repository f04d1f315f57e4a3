"""`x[key]` and `x[key] = value` with integers and slices, which the matcher takes from torch."""

import itertools
import math

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import eagerbackend as eb
from tests.support import assert_identical, assert_no_kernel_was_refused

PARTS = [0, -1, 3, -5, 2**70, True, None, ..., np.int64(1), 1.0]
PARTS += [slice(*bounds) for bounds in [(None,), (1, -1), (-9, 9, 2), (2, 1), (0, 2**70, 99)]]
PARTS += [slice(None, None, -1), slice(None, None, 0), slice(0.5, 2)]
KEYS = [*PARTS, *(key for n in (0, 1, 2, 3) for key in itertools.product(PARTS, repeat=n))]
NUMBERS = [0, 1, -1, 127, 128, 256, 2**31, 2**53 + 1, 2**63, 2**70, True, 0.1, -0.0, 2.7, 7e4, 1e39]
NUMBERS += [math.inf, math.nan, 1j]
DTYPES = "bool uint8 int8 int32 int64 float16 bfloat16 float32 float64 complex64".split()


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except Exception as error:
        return type(error), str(error)


@pytest.mark.parametrize(
    "make", [lambda x: x[0], lambda x: x.permute(2, 0, 1)[1:], lambda x: x[1].detach()]
)
def test_views_and_errors_are_torchs(make):
    def describe(x, key):
        view = x[key]
        layout = view.shape, view.stride(), view.storage_offset()
        return type(view) is type(x), view._is_view(), layout

    base = torch.arange(60.0).view(3, 4, 5).clone()
    native, ours = make(base), make(eb.Tensor(base))
    for key in KEYS:
        assert outcome(describe, ours, key) == outcome(describe, native, key), key


@pytest.mark.parametrize("dtype", DTYPES)
def test_assigned_numbers_are_converted_as_natively(dtype):
    def assign(x, key, number):
        x[key] = number
        return repr(x.tolist()), x._version

    for key, number in itertools.product((1, slice(1, 3)), NUMBERS):
        x = torch.zeros(4, dtype=getattr(torch, dtype))
        ours = eb.Tensor(x).detach()
        assert outcome(assign, ours, key, number) == outcome(assign, x, key, number), number
    assert eb.stats().compiled_ops > 0


def test_assigned_tensors(put):
    def assign(x):
        start = x._version
        x[1:, 1] += 2
        x[0] = x[2]
        x[:2, :2] = x[2, 2]
        x[:, 3] = (x[:, 0] * 1.5).long()
        x[1:, :3] = x[None, :1, 1:] * 2
        return x, x._version - start, outcome(x.__setitem__, slice(1, 3), x[:2])[0].__name__

    with eb.backend(None):
        x = torch.arange(12.0).view(3, 4)
        expected = assign(x.clone())
    actual = assign(put(x))
    assert_identical(actual[0], expected[0])
    assert actual[1:] == expected[1:]
    assert eb.stats().compiled_ops > 0
    assert_no_kernel_was_refused()


@pytest.mark.parametrize("start", [0, 2])
def test_a_view_that_autograd_follows_later(put, start):
    def gradient(put):
        weight = put(torch.arange(3.0)).requires_grad_()
        base = put(torch.ones(6, 4))[start:].detach()
        view = base[1:][1, 1:]
        view.mul_(weight)
        base.mul_(put(torch.arange(4.0)))
        return torch.autograd.grad(base.sum() + view.square().sum(), weight)

    with eb.backend(None):
        expected = gradient(lambda x: x)
    assert_identical(gradient(put), expected)
    assert eb.stats().compiled_ops > 0
    assert_no_kernel_was_refused()


def test_tangents_follow_an_index():
    x = eb.Tensor(torch.arange(4.0))
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(forward_ad.make_dual(x, x * 2)[1:3]).tangent
    assert (type(tangent), tangent.tolist()) == (eb.Tensor, [2, 4])


def test_other_modes_see_the_usual_calls():
    seen = []

    def watch(self, func, types, args=(), kwargs=None):
        seen.append(func.__name__)
        return func(*args, **(kwargs or {}))

    x = eb.Tensor(torch.ones(3))
    with type("Ops", (TorchDispatchMode,), {"__torch_dispatch__": watch})():
        x[1:]
    with type("Functions", (TorchFunctionMode,), {"__torch_function__": watch})():
        x[1:]
    assert seen == ["slice.Tensor", "__getitem__"]
    assert_identical(
        torch.vmap(lambda row: row[1:] + x[1:])(x.expand(2, 3)), torch.full((2, 2), 2.0)
    )
