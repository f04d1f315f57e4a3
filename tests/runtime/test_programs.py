"""Whole steps as programs: library calls within them, sizes as arguments, and threads."""

import random

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import eagerbackend as eb
from eagerbackend._core.caches import Cache
from eagerbackend._core.sizes import Guards, larger, smaller
from eagerbackend._frontend.recording import record
from eagerbackend._schedule import sizing
from tests.support import SETTINGS, assert_identical, assert_same, long_strides, run_python


def count_calls(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *a, **k: calls.append(1) or function(*a, **k))
    return calls


@pytest.mark.parametrize("fast_path", [True, False])
def test_a_training_step_is_two_programs(fast_path):
    def train():
        torch.manual_seed(0)
        net = nn.Sequential(nn.Conv2d(2, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(64, 3))
        optimizer, x = torch.optim.AdamW(net.parameters()), torch.randn(5, 2, 6, 6)
        for _ in range(3):
            eb.reset_stats()
            (loss := net(x).square().mean()).backward()
            nn.utils.clip_grad_norm_(net.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            yield loss.item() + net[0].bias[0].item()

    expected = list(train())
    with eb.backend("cpu"), eb.configure(fast_path=fast_path, strict=True):
        assert list(train()) == pytest.approx(expected, rel=1e-5)
    assert eb.stats().flush_reasons == {"gradients": 1, "read": 1}


def test_a_library_call_waits_and_sees_the_values_of_its_time():
    x, weight = (eb.Tensor(torch.ones(1, 2, side, side, dtype=torch.int64)) for side in (5, 3))
    y, _ = F.conv2d(x, weight), F.conv2d(x, weight).cumsum(1)
    weight.zero_()
    del _
    assert not eb.stats().library_calls
    assert y.sum().item() == 18 * 9
    assert eb.stats().library_calls == {"aten.convolution.default": 1}


def test_new_sizes_reuse_bindings_and_plans(monkeypatch, device):
    def step(x, w):
        y = torch.cat([x, x[:3] * 2]) @ w
        return (y - y.amax(1, keepdim=True)).relu_().add(y).sum(0)

    w = torch.randint(3, (64, 20)).float()
    counts = (
        count_calls(monkeypatch, record, "bind"),
        count_calls(monkeypatch, sizing, "sized_plan"),
    )
    for rows in range(100, 200):
        x = torch.randint(3, (rows, 64)).float()
        assert_identical(step(eb.Tensor(x, device), eb.Tensor(w, device)), step(x, w))
        if rows == 109:
            [calls.clear() for calls in counts]
    assert sum(map(len, counts)) <= 6


def test_a_reused_binding_still_refuses_what_torch_refuses():
    x = eb.Tensor(torch.ones(40, 50))
    for rows in (7, 8, 9):
        assert_same(x[:rows, :30] @ x[:30, :rows], torch.full((rows, rows), 30.0))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        x[:9, :31] @ x[:30, :9]


def decide(a, b):
    return larger(a // b, 3) * b if a % b == 0 or a > 2 * b else smaller(a - b, 5) + (a == b + 1)


@pytest.mark.quick
@settings(SETTINGS, max_examples=300)
@given(*[st.integers(1, 12)] * 4)
def test_a_formula_holds_wherever_its_guards_do(a, b, c, d):
    guards = Guards()
    formula = guards.formula([decide(guards.input(a), guards.input(b))])
    assert formula.evaluate((a, b)) == [decide(a, b)]
    assert formula.evaluate((c, d)) in (None, [decide(c, d)])


@pytest.mark.quick
def test_a_cache_drops_what_was_least_recently_used():
    cache = Cache(8)
    for key in range(100):
        cache.add(key, str(key))
        assert cache.get(0) == "0"
    assert cache.get(1) is None and cache.get(99) == "99"


@pytest.mark.long
@pytest.mark.parametrize("parent_launches", [True, False])
def test_a_forked_child_uses_all_its_threads(parent_launches):
    code = f"""
        import os
        torch.set_num_threads(3)
        x = eb.Tensor(torch.tensor([0.0])).expand(1 << 22)
        if {parent_launches}:
            x.exp().sum().item()
        if (child := os.fork()) == 0:
            print(x.exp().sum().item(), len(os.listdir("/proc/self/task")) >= 3, flush=True)
            os._exit(0)
        os.waitpid(child, 0)
    """
    assert run_python(code=code, timeout=120).stdout.split() == [f"{1 << 22}.0", "True"]


def test_the_thread_count_is_read_at_each_launch():
    x, before = torch.randint(3, (300, 300)).float(), torch.get_num_threads()
    try:
        for threads in (1, 5, 2):
            torch.set_num_threads(threads)
            ours = eb.Tensor(x)
            assert_identical((ours @ ours).sum(0), (x @ x).sum(0))
    finally:
        torch.set_num_threads(before)


def test_operators_keep_their_meaning_with_any_operand():
    class Other:
        def __radd__(self, _):
            return "other"

    plain = torch.arange(6.0).view(2, 3)
    ours, turned = eb.Tensor(plain), plain.t().contiguous().t()
    for _ in range(3):  # the C++ module takes a call that it has seen
        assert ours + Other() == "other"
        assert (turned + ours).stride() == (turned + plain).stride()
        for number in (2, 0.5, True, 2**63 - 1, 1j):
            both = [(number * x, x - 1 + number, x / number, 1 - x) for x in (ours, plain)]
            assert_same(*both)
        with pytest.raises(RuntimeError, match="must match"):
            ours * ours.t()
        with pytest.raises(TypeError):
            ours - "text"


@pytest.mark.parametrize(
    ("function", "first", "second"),
    [
        (lambda x: F.pad(x, (-1, -2, -3, -4)), (2, 3, 8, 4), (2, 3, 11, 9)),
        (lambda x: F.conv2d(x, x.new_ones(6, 3, 5, 4), padding=(1, 0)), (2, 3, 3, 4), (2, 3, 3, 9)),
        (lambda x: F.conv2d(x, x.new_ones(6, 3, 4, 4), stride=4), (2, 3, 5, 7), (2, 3, 9, 13)),
        (lambda x: F.glu(x, 1), (5, 2, 7), (5, 6, 7)),
    ],
)
def test_a_result_of_size_one_does_not_stand_for_larger_ones(function, first, second, device):
    for x in (torch.randn(first), torch.randn(second)):
        ours, native = function(eb.Tensor(x, device)), function(x)
        assert_same(ours, native)
        assert long_strides(ours) == long_strides(native)
    assert not eb.stats().fallback_ops


RESHAPING = {
    "crop": lambda x: F.pad(x, (-1, 0, 1, -2)),
    "reflect": lambda x: F.pad(x, (1, 1, -1, 0), "reflect"),
    "convolve": lambda x: F.conv2d(x, x.new_ones(2, x.shape[1], 2, 3), stride=(2, 1)),
    "transposed": lambda x: F.conv_transpose2d(x, x.new_ones(x.shape[1], 2, 2, 2), padding=1),
    "pool": lambda x: F.avg_pool2d(x, 2),
    "resize": lambda x: F.interpolate(x, scale_factor=0.5),
    "repeat": lambda x: x.repeat(1, x.shape[0], 1, 2),
    "join": lambda x: torch.cat([x] * 9, 2),
    "flip": lambda x: x.flip(1).roll(1, 2).cumsum(3),
    "glu": lambda x: F.glu(x, 2),
    "attend": lambda x: F.scaled_dot_product_attention(x.int().double(), *[x.double()] * 2),
}


@pytest.mark.parametrize("name", RESHAPING)
def test_a_decision_serves_only_the_sizes_that_it_fits(name):
    chance = random.Random(0)
    for _ in range(60):
        x = torch.randint(-3, 4, [chance.randint(1, 6) for _ in range(4)]).float()
        x = x.contiguous(
            memory_format=chance.choice([torch.contiguous_format, torch.channels_last])
        )
        try:
            native = RESHAPING[name](x)
        except RuntimeError:
            with pytest.raises(RuntimeError):
                RESHAPING[name](eb.Tensor(x))
            continue
        assert_same(ours := RESHAPING[name](eb.Tensor(x)), native)
        assert not native.numel() or long_strides(ours) == long_strides(native)


def test_the_updates_of_all_parameters_are_one_program(strict):
    with eb.backend("cpu"):
        net = nn.Sequential(*(nn.Linear(4, 4) for _ in range(6)))
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        for _ in range(2):
            eb.reset_stats()
            net(torch.ones(2, 4)).sum().backward()
            optimizer.step()
            eb.synchronize()
    assert eb.stats().flush_reasons == {"gradients": 1, "synchronize": 1}
