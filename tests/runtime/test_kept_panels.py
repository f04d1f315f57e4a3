"""Linear layers, whose products pack a weight themselves until a copy of it is kept."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import eagerbackend as eb
from eagerbackend._core import runtime
from tests.codegen.test_contractions import whole
from tests.runtime.test_kept_copies import WRITES, nothing_kept, pytestmark, warmed  # noqa: F401
from tests.support import assert_identical, assert_same, memory_left, plain, run_python


@pytest.mark.every_case
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_kept_copy_changes_no_bit(dtype):
    """With shared kernels, an epilogue, several blocks of depth, a view, and ragged rows."""
    torch.manual_seed(0)
    given = torch.randn(3, 200, 310, dtype=dtype) / 20

    def layers(x, weights):
        first, second = (F.linear(x, weight[8:, 5:305]) for weight in weights[1:])
        return first * second.relu()

    weights = eb.Tensor(given)
    for rows in 97, 100, 101, 102, 400:
        eb.empty_cache()
        x = torch.randn(rows, 300, dtype=dtype)
        first = plain(layers(eb.Tensor(x), weights))
        assert not runtime.kept_copies.nbytes
        assert_same(first, layers(x, given))
        for _ in range(2):
            assert_identical(layers(eb.Tensor(x), weights), first)
            assert runtime.kept_copies.nbytes >= 2 * 192 * 300 * given.itemsize


@pytest.mark.parametrize("write", ["data", "new data", "numpy", "address", "storage", "fused step"])
def test_a_changed_weight_is_seen_at_once(write):
    native, x = nn.Linear(256, 128, bias=False), whole(30, 256)
    native.weight.data = whole(128, 256)
    ours, own_x = eb.to(copy.deepcopy(native), "cpu"), eb.Tensor(x)
    assert warmed(ours, own_x) == 1 and runtime.kept_copies.nbytes
    for _ in range(2):
        earlier, expected = ours(own_x), native(x).detach()
        WRITES[write](native), WRITES[write](ours)
        assert_identical((earlier, ours(own_x)), (expected, native(x)))
        warmed(ours, own_x)


def test_training_packs_no_copy():
    layer, x = eb.to(nn.Linear(256, 128), "cpu"), eb.Tensor(whole(30, 256))
    optimizer = torch.optim.SGD(layer.parameters(), 0.001)
    for _ in range(4):
        eb.synchronize(), eb.reset_stats()
        plain(y := layer(x))
        assert eb.stats().launches == 1 and not runtime.kept_copies.nbytes
        y.square().mean().backward()
        optimizer.step()


def test_it_runs_with_no_room_for_a_copy(strict):
    weight, x = whole(2048, 256), whole(30, 256)
    ours = eb.Tensor(x), eb.Tensor(weight)
    plain(F.linear(*ours))
    with memory_left("cpu", weight.nbytes // 2):
        for _ in range(3):
            assert_identical(F.linear(*ours), F.linear(x, weight))


@pytest.mark.long
def test_the_panels_for_avx2():
    run_python(code="""
        import torch
        from eagerbackend._devices import targets
        from tests.runtime.test_kept_panels import test_a_kept_copy_changes_no_bit

        target = targets.named()["x86-64-v3"]
        targets.host = lambda: target
        test_a_kept_copy_changes_no_bit(torch.float32)
        test_a_kept_copy_changes_no_bit(torch.float64)
    """)  # fmt: skip
