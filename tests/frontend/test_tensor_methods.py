"""Every public attribute of torch.Tensor, tried on a pending tensor with a few argument lists."""

import warnings

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

import eagerbackend as eb
from tests.support import assert_same

NAMES = [name for name in dir(torch.Tensor) if not name.startswith("_")]
ARGUMENTS = [lambda other: (), lambda other: (1,), lambda other: (other,), lambda other: (0, 1)]
# Memory that nothing has written, and addresses.
UNDEFINED = ("new", "new_empty", "new_empty_strided", "data_ptr", "const_data_ptr")


def attempt(name, arguments, put):
    torch.default_generator.manual_seed(0)
    x = put(torch.tensor([[0.5, 0.125], [0.25, 0.75]])) * 0.5
    other = put(torch.tensor([[1.0, 0.5], [0.25, 2.0]])) * 0.5
    try:
        with warnings.catch_warnings(action="ignore"):
            member = getattr(x, name)
            result = member(*arguments(other)) if callable(member) else member
    except Exception as error:
        return [type(error)]
    return [*tree_leaves(result), x, other]


def comparable(value):
    if isinstance(value, torch.Tensor):
        value = value.dequantize() if value.is_quantized else value
        return value if value.layout is torch.strided else value.to_dense()
    if isinstance(value, np.ndarray | torch.UntypedStorage | torch.TypedStorage):
        with warnings.catch_warnings(action="ignore"):
            return value.tolist()
    return value


@pytest.mark.parametrize("part", range(8))
def test_public_methods(part, put):
    calls = [(name, arguments) for name in NAMES[part::8] for arguments in ARGUMENTS]
    with eb.backend(None):
        expected = [attempt(*call, lambda x: x) for call in calls]
    actual = [attempt(*call, put) for call in calls]
    eb.synchronize()
    for (name, _), ours, theirs in zip(calls, actual, expected, strict=True):
        assert len(ours) == len(theirs), (name, ours, theirs)
        for a, b in list(zip(ours, theirs, strict=True))[name in UNDEFINED :]:
            a, b = comparable(a), comparable(b)
            if isinstance(b, torch.Tensor):
                assert_same(a, b, msg=lambda message, name=name: f"{name}: {message}")
            else:
                assert a == b, name
    assert eb.stats().compiled_ops > len(calls) / 4


RESHAPED_VIEWS = {
    "t": lambda y: y.view(2, 2).t_().add_(1),
    "transpose": lambda y: y.view(2, 2).transpose_(0, 1)[0].mul_(2),
    "swapaxes": lambda y: (y.view(2, 2).swapaxes_(0, 1), y.mul_(2))[0],
    "squeeze": lambda y: y.view(1, 4).squeeze_(0).mul_(2),
    "unsqueeze": lambda y: y[1:].unsqueeze_(dim=1).mul_(y[:3, None] + 1),
    "as_strided": lambda y: y[1:].as_strided_((2,), (2,), 1).mul_(3),
    "later": lambda y: torch.zeros_like(y).view(2, 2).t_().add_(y.view(2, 2)),
}


@pytest.mark.every_case
@pytest.mark.parametrize("name", RESHAPED_VIEWS)
def test_gradients_through_a_view_that_is_reshaped_in_place(name):
    def gradient(x):
        y = RESHAPED_VIEWS[name](x.requires_grad_() * 2)
        return y, y.stride(), torch.autograd.grad(y.square().sum(), x)

    with eb.configure(strict=True):
        assert_same(gradient(eb.Tensor(torch.arange(4.0))), gradient(torch.arange(4.0)))
    with pytest.raises(RuntimeError, match="view of a leaf"):
        eb.Tensor(torch.ones(2, 2)).requires_grad_()[1:].t_()
