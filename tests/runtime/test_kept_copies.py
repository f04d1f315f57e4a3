"""Packed copies of weights: kept while they are right, and within their bound."""

import copy
import ctypes
import gc
import threading

import pytest
import torch
import torch.nn.functional as F

import eagerbackend as eb
from eagerbackend._core import runtime
from eagerbackend._devices import targets
from eagerbackend._runtime.queue import SPARE_KEPT_BYTES
from tests.codegen.test_contractions import whole
from tests.support import assert_identical, memory_left, plain

pytestmark = pytest.mark.skipif(not targets.host().has_tiles, reason="torch computes them")


@pytest.fixture(autouse=True)
def nothing_kept():
    gc.collect()
    eb.empty_cache()


def warmed(layer, x):
    """The launches of a call, once it has been made twice."""
    for _ in range(3):
        eb.reset_stats()
        with torch.no_grad():
            plain(layer(x))
    return eb.stats().launches


def by_address(layer):
    ctypes.c_float.from_address(layer.weight.data_ptr() + 8).value += 3


def by_step(kind, **options):
    def step(layer):
        layer.weight.grad = torch.ones_like(layer.weight)
        kind([layer.weight], lr=1, **options).step()

    return step


def by_storage(layer):
    layer.weight.untyped_storage().copy_(layer.weight.detach().neg().untyped_storage())


WRITES = {
    "data": lambda layer: layer.weight.data.mul_(2),
    "new data": lambda layer: setattr(layer.weight, "data", layer.weight.data + 1),
    "element": lambda layer: layer.weight.data.__setitem__((3, 2, 1, 0), 7),
    "numpy": lambda layer: layer.weight.detach().numpy().__imul__(3),
    "dlpack": lambda layer: torch.from_dlpack(layer.weight.detach()).add_(1),
    "address": by_address,
    "storage": by_storage,
    "state": lambda layer: layer.load_state_dict({"weight": torch.ones(16, 16, 3, 3)}),
    "out": lambda layer: torch.neg(layer.weight.detach() + 1, out=layer.weight.data),
    "fallback": lambda layer: layer.weight.data.random_(0, 3, generator=torch.manual_seed(1)),
    "step": by_step(torch.optim.SGD),
    "foreach step": by_step(torch.optim.SGD, foreach=True),
    "fused step": by_step(torch.optim.SGD, fused=True),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_changed_weight_is_seen_at_once(write):
    native, x = torch.nn.Conv2d(16, 16, 3, bias=False), whole(1, 16, 18, 18)
    native.weight.data = whole(16, 16, 3, 3)
    ours, own_x = eb.to(copy.deepcopy(native), "cpu"), eb.Tensor(x)
    warmed(ours, own_x)
    assert runtime.kept_copies.nbytes
    for _ in range(2):
        earlier, expected = ours(own_x), native(x).detach()
        WRITES[write](native), WRITES[write](ours)
        assert_identical((earlier, ours(own_x)), (expected, native(x)))
        warmed(ours, own_x)


def test_memory_that_was_handed_out_earlier_is_never_copied():
    weight, x = eb.Tensor(whole(16, 5, 3, 3)), eb.Tensor(whole(2, 5, 6, 6))
    array = weight.numpy()
    for _ in range(4):
        array += 1
        assert_identical(F.conv2d(x, weight), F.conv2d(plain(x), torch.from_numpy(array)))
    assert not runtime.kept_copies.nbytes


def test_it_is_packed_once_for_any_size_and_view():
    first, second = given = whole(2, 16, 5, 3, 3)
    weights, x = eb.Tensor(given), eb.Tensor(whole(2, 5, 9, 9))

    def both(x):
        return F.conv2d(x, weights[0]) - F.conv2d(x + 1, weights[1])

    plain(both(x))
    cold = eb.stats().launches
    assert warmed(both, x) == cold - 2
    kept, smaller = runtime.kept_copies.nbytes, x[..., :7].contiguous()
    assert_identical(
        both(smaller), F.conv2d(plain(smaller), first) - F.conv2d(plain(smaller) + 1, second)
    )
    assert runtime.kept_copies.nbytes == kept


def test_training_keeps_nothing():
    layer, x = eb.to(torch.nn.Conv2d(5, 16, 3), "cpu"), eb.Tensor(whole(2, 5, 6, 6))
    optimizer = torch.optim.SGD(layer.parameters(), 0.01)
    for _ in range(4):
        loss = layer(x).square().mean()
        loss.backward()
        loss.item()
        assert not runtime.kept_copies.nbytes
        optimizer.step()


@pytest.mark.parametrize("end", ["death", "write", "empty_cache", "shortage"])
def test_it_is_freed(end):
    layer, x = eb.to(torch.nn.Conv2d(64, 64, 3), "cpu"), eb.Tensor(whole(1, 64, 4, 4))
    warmed(layer, x)
    assert runtime.kept_copies.nbytes == layer.weight.nbytes
    if end == "death":
        del layer
    elif end == "write":
        layer.weight.data.zero_()
    elif end == "empty_cache":
        eb.empty_cache()
    else:
        with memory_left("cpu", 1000):
            assert_identical(x.repeat(20, 1, 1, 1), plain(x).repeat(20, 1, 1, 1))
    assert not runtime.kept_copies.nbytes


def test_the_bound():
    """A layer with one output channel is packed with a vector's worth."""
    weights = [eb.Tensor(whole(1, 4096, 5, 5)) for _ in range(16)]
    x = eb.Tensor(whole(1, 4096, 5, 6))
    warmed(lambda x: sum(F.conv2d(x, weight) for weight in weights), x)
    live = eb.parallel.get_device("cpu").state.live
    assert SPARE_KEPT_BYTES // 2 < runtime.kept_copies.nbytes <= live + SPARE_KEPT_BYTES


def test_threads_share_a_copy():
    weight, x, results = eb.Tensor(whole(16, 5, 3, 3)), whole(2, 5, 9, 9), []

    def work():
        results.extend(plain(F.conv2d(eb.Tensor(x), weight)) for _ in range(20))

    threads = [threading.Thread(target=work) for _ in range(3)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert_identical(results, [F.conv2d(x, plain(weight))] * 60)
    assert runtime.kept_copies.nbytes == weight.nbytes
