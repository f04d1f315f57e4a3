"""Moving tensors of other subclasses."""

import copy

import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._pytree import tree_map_only

import eagerbackend as eb
from eagerbackend.parallel import DataParallel, ModelParallel, OnDevice
from tests.support import assert_same


class Opaque(torch.Tensor):
    def __new__(cls, inner):
        self = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda t: t.inner, (args, kwargs or {}))
        return tree_map_only(torch.Tensor, cls, func(*args, **kwargs))


class Doubling(nn.Parameter):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
        return result * 2 if func is nn.functional.linear else result


def quantized(activations=False):
    from torchao import quantization as q

    net = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 8))
    config = q.Int8DynamicActivationInt8WeightConfig if activations else q.Int8WeightOnlyConfig
    q.quantize_(net, config())
    return net


def devices_of(t):
    names = t.__tensor_flatten__()[0] if hasattr(t, "__tensor_flatten__") else []
    return set().union(*(devices_of(getattr(t, name)) for name in names)) or {str(eb.device_of(t))}


def nested():
    return TwoTensor(*(TwoTensor(torch.rand(2, 3), torch.rand(2, 3)) for _ in range(2)))


@pytest.mark.parametrize("activations", [False, True])
def test_a_quantized_model_moves_there_and_back(put, device, activations):
    with eb.backend(None):
        net, x = quantized(activations), torch.linspace(-1, 1, 64).view(2, 32)
        expected, weight = net(x), net[0].weight
    assert put(net)[0].weight is weight and isinstance(weight, nn.Parameter)
    assert devices_of(weight) == {str(eb.device_of(weight))} == {f"{device}:0"}
    assert_same(net(put(x)), expected)
    assert eb.stats().compiled_ops
    with eb.backend(None):
        assert devices_of(eb.to_torch(net)[0].weight) == {"None"}
        assert_same(net(x), expected)


@pytest.mark.parametrize(
    "place",
    [
        lambda net: OnDevice(net, "cpu:1"),
        lambda net: ModelParallel(net, "cpu:1,cpu:2", 0),
        lambda net: DataParallel(net, "cpu:1,cpu:2"),
    ],
)
def test_a_quantized_model_is_placed(place):
    net, x = quantized(), torch.linspace(-1, 1, 64).view(2, 32)
    expected = net(x)
    assert_same(place(net)(x), expected)
    assert devices_of(net[0].weight) == {"cpu:1"} and eb.stats().compiled_ops


@pytest.mark.parametrize("move", [eb.to, eb.Tensor, lambda t, to: eb.to({"t": [t, t]}, to)["t"][1]])
def test_nested_wrappers_are_copied(move, device):
    there = move(t := nested(), device)
    assert (devices_of(t), devices_of(there)) == ({"None"}, {f"{device}:0"})
    assert eb.to(there, device) is there
    back = eb.to_torch(there + there)
    assert devices_of(back) == {"None"} and back.b.a.tolist() == (t.b.a * 2).tolist()


def test_a_gradient_comes_back_to_a_wrapper(device):
    t = TwoTensor(torch.ones(3), torch.full((3,), 2.0)).requires_grad_()
    eb.to(t, device).square().sum().backward()
    assert devices_of(t.grad) == {"None"}
    assert (t.grad.a.tolist(), t.grad.b.tolist()) == ([2] * 3, [4] * 3)


def test_the_parts_of_wrappers_stay_tied(device):
    net = nn.Module()
    net.register_buffer("plain", torch.zeros(3))
    net.register_buffer("wrapper", TwoTensor(net.plain, torch.zeros(3)))
    eb.to(net, device).plain.add_(1)
    assert net.wrapper.a.tolist() == [1] * 3 and devices_of(net.wrapper) == {f"{device}:0"}


@pytest.mark.quick
@pytest.mark.parametrize("wrap", [Opaque, lambda t: TwoTensor(Opaque(t), Opaque(t))])
def test_a_wrapper_that_hides_its_parts_is_refused(wrap):
    net = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    net[1].register_buffer("hidden", t := wrap(torch.ones(2)))
    for move in (
        lambda: eb.to(t, "cpu"),
        lambda: eb.Tensor(t),
        lambda: eb.to([net[0], t], "cpu"),
        lambda: eb.to(net, "cpu"),
        lambda: ModelParallel(net, "cpu:0,cpu:1", 0),
    ):
        with pytest.raises(TypeError, match="Opaque cannot be moved"):
            move()
    assert eb.device_of(net[0].weight) is None and eb.to_torch(t) is t


def test_a_class_with_functions_of_its_own_keeps_them(device):
    net, x = nn.Linear(2, 2), torch.ones(1, 2)
    net.weight = Doubling(net.weight.detach())
    expected = copy.deepcopy(net)(x)
    with pytest.warns(UserWarning, match="Doubling stays on the host"):
        eb.to(net, device)
    assert_same(net(eb.to(x, device)), expected)
    assert str(eb.device_of(net.bias)) == f"{device}:0"


@pytest.mark.quick
def test_a_tensor_without_memory_is_refused():
    (t := torch.ones(1 << 10)).untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage was freed"):
        eb.to(t, "cpu")
