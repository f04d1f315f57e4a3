"""Views and ops that the matcher takes ahead of autograd, which must not be able to tell."""

import itertools

import pytest
import torch
from torch.autograd import forward_ad

import eagerbackend as eb
from tests.frontend.test_indexing import outcome
from tests.support import assert_same

DIMS = -4, -3, -1, 0, 1, 2, 3, 2**70, True
SIZES = -2, -1, 0, 1, 2, 6, 12, 24, 2**62
SHAPES = [shape for rank in range(4) for shape in itertools.product(SIZES, repeat=rank)]
FEW_DIMS = [dims for count in range(3) for dims in itertools.product(DIMS, repeat=count)]
CALLS = [
    (name, dims) for name in "transpose t unsqueeze squeeze flatten".split() for dims in FEW_DIMS
]
CALLS += [("permute", dims) for dims in (*FEW_DIMS, *itertools.product(range(-2, 4), repeat=3))]
CALLS += [(name, shape) for name in ("view", "reshape") for shape in SHAPES]
CALLS += [
    (name, (kind(numbers),))
    for name in ("view", "reshape", "permute", "transpose", "squeeze")
    for kind in (tuple, list, torch.Size)
    for numbers in [(2, 0, 1), (1, 0), (4, -1), ()]
]
CALLS += [(name, (dtype,)) for name in ("to", "view") for dtype in (torch.float32, torch.int32)]
SOURCES = {
    "whole": lambda x: x,
    "turned": lambda x: x.view(6, 4).t(),
    "with a unit": lambda x: x.view(2, 2, 12)[:, 1:, ::2],
    "expanded": lambda x: x[0, :1].expand(2, 3, 4),
    "detached": lambda x: x[1].detach(),
    "flat": lambda x: x.flatten(),
}
MODES = torch.enable_grad, torch.no_grad, torch.inference_mode


@pytest.mark.every_case
@pytest.mark.parametrize("source", SOURCES)
def test_methods_give_torchs_views_and_errors(source):
    def describe(x, name, arguments):
        try:
            view = getattr(x, name)(*arguments)
        except TypeError:  # Python's own message names the class
            return TypeError
        layout = view.shape, view.stride(), view.storage_offset(), view.dtype
        return type(view) is type(x), view is x, view._base is x, view._is_view(), layout

    base = torch.arange(48.0 if source == "with a unit" else 24.0).view(2, -1, 4).clone()
    native, ours = SOURCES[source](base), SOURCES[source](eb.Tensor(base))
    for call in CALLS:
        assert outcome(describe, ours, *call) == outcome(describe, native, *call), call


VIEWS = {
    "methods": lambda x: x.t().unsqueeze(0).permute(2, 1, 0)[1:].squeeze(2),
    "functions": lambda x: torch.narrow(torch.transpose(x, 0, 1), 1, 1, 2).diagonal(),
    "of a complex view": lambda x: torch.view_as_real(torch.view_as_complex(x.view(6, 2))[2:]).t(),
}


@pytest.mark.every_case
@pytest.mark.parametrize("view", VIEWS)
def test_autograd_follows_a_view_later_as_natively(view):
    def program(made_in, viewed_in, writes_view):
        weight = torch.full((), 3.0, requires_grad=True)
        with made_in():
            x = torch.arange(12.0).view(3, 4) + 1
        with viewed_in():
            part = VIEWS[view](x)
        (part[1:] if writes_view else x).mul_(weight)
        (x.square().sum() + (part * 2).sum()).backward()
        return weight.grad.item(), x._version, part._version, part._base is x

    for case in itertools.product(MODES, MODES, (False, True)):
        expected = outcome(program, *case)
        with eb.backend("cpu"):
            actual = outcome(program, *case)
        is_error = expected[0] is RuntimeError
        assert actual[0] is RuntimeError if is_error else actual == expected, case


def test_a_write_that_autograd_does_not_follow_still_spoils_a_saved_tensor():
    with eb.backend("cpu"):
        for write in (torch.relu_, torch.Tensor.zero_, lambda y: y.t().copy_(torch.ones(2, 2))):
            for _ in range(3):  # the matcher takes a call once it is known
                y = torch.ones(2, 2, requires_grad=True).exp()
                with torch.no_grad():
                    write(y)
                with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                    y.sum().backward()


def test_tangents_and_autocast_are_not_passed_over():
    def program():
        x = torch.arange(6.0).view(2, 3) / 4
        for _ in range(3):
            with torch.no_grad(), forward_ad.dual_level():
                dual = forward_ad.make_dual(x.clone(), x + 1)
                tangent = forward_ad.unpack_dual(torch.neg(dual.t().reshape(-1)).pow(2)).tangent
            with torch.autocast("cpu"):
                product = torch.mm(x, x.t())
            torch.mm(x, x.t())
        return tangent, product

    expected = program()
    with eb.backend("cpu"):
        assert_same(program(), expected)
    assert eb.stats().compiled_ops > 0
