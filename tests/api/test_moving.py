"""`to` and `to_torch` on containers and lazy modules."""

import collections
import dataclasses
import types

import pytest
import torch
from torch import nn
from torch.nn.utils import rnn
from transformers import BatchEncoding
from transformers.modeling_outputs import BaseModelOutput

import eagerbackend as eb
from eagerbackend._runtime.storage import cell_of
from tests.support import assert_same

Pair = collections.namedtuple("Pair", "first label")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    first: torch.Tensor
    label: str = "label"


class Attributes(dict):
    def __init__(self, first):
        super().__init__(first=first)
        self.__dict__ = self


def item(container):
    return container["first"]


def attribute(container):
    return container.first


CONTAINERS = {
    "nested": (lambda t: {"a": [1, ("label", t, None)]}, lambda c: c["a"][1][1]),
    "defaultdict": (lambda t: collections.defaultdict(list, first=t), item),
    "read_only": (lambda t: types.MappingProxyType({"first": t}), item),
    "attribute_dict": (Attributes, lambda c: c.first if c.first is c["first"] else None),
    "namedtuple": (lambda t: Pair(t, "label"), attribute),
    "dataclass": (Frozen, attribute),
    "namespace": (lambda t: types.SimpleNamespace(first=t), attribute),
    "deque": (lambda t: collections.deque([t], 3), lambda c: c[0]),
    "user_list": (lambda t: collections.UserList([t]), lambda c: c[0]),
    "return_type": (lambda t: torch.return_types.max((t, t)), lambda c: c.values),
    "packed": (lambda t: rnn.PackedSequence(t, torch.tensor([2, 1])), lambda c: c.data),
    "batch_encoding": (lambda t: BatchEncoding({"first": t}), attribute),
    "model_output": (BaseModelOutput, lambda c: c[0] if c[0] is c.last_hidden_state else None),
}


@pytest.mark.quick
@pytest.mark.parametrize("name", CONTAINERS)
def test_containers_keep_their_class(name):
    (make, pick), x = CONTAINERS[name], torch.ones(3, requires_grad=True)
    there = eb.to(original := make(x), "cpu:1")
    back = eb.to_torch(there)
    assert type(there) is type(back) is type(original) and pick(original) is x
    assert str(eb.device_of(pick(there))) == "cpu:1" and type(pick(back)) is torch.Tensor
    pick(back).sum().backward()
    assert x.grad.tolist() == [1, 1, 1]


def test_ties_are_kept(device):
    net, data = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), torch.ones(1 << 16)
    net[1].weight = net[0].weight
    state, again, rows = eb.to([net.state_dict()] * 2 + [(data[:2], data[2:4])], device)
    assert state is again and hasattr(state, "_metadata")
    assert eb.stats().bytes_to_device < 1024 and eb.device_of(rows[1]).type == device
    for ties in (state, eb.to_torch(state)):
        ties["0.weight"].add_(1)
        assert_same(ties["1.weight"], ties["0.weight"])
    moved = eb.to({"net": net, "weight": net[0].weight, "x": data, "y": data}, device)
    assert moved["net"] is net and moved["weight"] is net[1].weight and moved["x"] is moved["y"]
    assert eb.device_of(net[0].weight).type == device


@pytest.mark.quick
def test_bad_contents_move_nothing():
    net, endless = nn.Linear(2, 2), []
    endless.append(endless)
    with pytest.raises(TypeError, match="dense"):
        eb.to([net, torch.ones(1, device="meta")], "cpu")
    with pytest.raises(ValueError, match="contains itself"):
        eb.to([net, endless], "cpu")
    with pytest.raises(TypeError, match="not str"):
        eb.to("label", "cpu")
    assert eb.device_of(net.weight) is None


@pytest.mark.parametrize("by", ["call", "state"])
@pytest.mark.parametrize("moved", [True, False])
def test_lazy_modules(by, moved, device):
    def make():
        torch.manual_seed(0)
        return nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d()).eval()

    x, native = torch.arange(8.0).view(2, 4), make()
    expected = native(x)
    with eb.backend(None if moved else device):
        net = eb.to(make(), device) if moved else make()
        parameters = list(net.parameters())
        if by == "state":
            net.load_state_dict(native.state_dict())
        assert_same(net(x), expected)
    assert all(a is b for a, b in zip(parameters, net.parameters(), strict=True))
    for t in (*parameters, *net.buffers()):
        assert eb.device_of(t).type == device and not cell_of(t).loans
    assert eb.stats().compiled_ops > 0 and type(net[0]) is nn.Linear
