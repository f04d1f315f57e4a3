"""A bad index raises at the call, and an index whose range is known costs no wait for the GPU."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import eagerbackend as eb
from eagerbackend._frontend.recording.known_indices import pending_range
from tests.support import assert_identical, require_device


@pytest.mark.parametrize("index", [3, -4])
def test_an_index_out_of_range_raises_at_the_call(index, gpu):
    x, picks = eb.Tensor(torch.ones(3, 2), gpu), eb.Tensor(torch.tensor([index, 0]), gpu)
    for call in (x.__getitem__, lambda i: x.__setitem__(i, 5), lambda i: F.embedding(i, x)):
        with pytest.raises(IndexError):
            call(picks + 0)
    assert x.sum().item() == 6


def test_indices_from_the_host_need_no_read_back(gpu, strict):
    x, picks = eb.Tensor(torch.arange(6.0).view(3, 2), gpu), torch.tensor([2, 0])
    with eb.backend(gpu):
        picked = F.embedding(torch.tensor([2, 0]), x) + x[picks]
    assert eb.stats().bytes_to_host == 0
    assert picked.tolist() == [[8, 10], [0, 2]]
    with pytest.raises(IndexError):
        F.embedding(picks - 1, x)


@pytest.mark.parametrize("read", [torch.Tensor.sum, eb.Tensor.tolist, eb.synchronize])
def test_a_deferred_check_raises_at_the_next_read(gpu, read):
    x, picks = eb.Tensor(torch.ones(3, 2), gpu), eb.Tensor(torch.tensor([2, 0]), gpu)
    with eb.configure(defer_checks=True):
        good, bad = x[picks + 0], x[picks + 1]
    assert eb.stats().bytes_to_host == 0
    with pytest.raises(RuntimeError, match=r"aten.index.Tensor, at .*indices.py:\d+, was given"):
        float(read(bad))
    assert good.sum().item() == 4


# Each is valid for 5 rows, and not for 4. Nothing is known of `n`.
KNOWN = {
    "arange": lambda x, n: torch.arange(5),
    "shifted": lambda x, n: (torch.arange(3) * 2 + 3)[:, None] - 3,
    "negative": lambda x, n: -1 - torch.arange(5, dtype=torch.int32),
    "argmax": lambda x, n: x.argmax(0),
    "max": lambda x, n: x.max(0).indices,
    "topk": lambda x, n: x.topk(2, 0).indices,
    "argsort": lambda x, n: x.argsort(0).flip(0),
    "clamp": lambda x, n: n.clamp(0, 4),
    "remainder": lambda x, n: n % 5,
    "quotient": lambda x, n: torch.arange(15) // 3,
    "where": lambda x, n: torch.where(n > 0, 4, 1),
    "joined": lambda x, n: torch.cat([torch.arange(2), torch.full((2,), 4)]),
}


@pytest.mark.parametrize("fast_path", [True, False])
@pytest.mark.parametrize("name", KNOWN)
def test_indices_of_known_range_need_no_read_back(name, fast_path, gpu):
    operands = torch.arange(10.0).view(5, 2), torch.tensor([-7, 9, 104])
    expected = operands[0][KNOWN[name](*operands)]
    with eb.backend(gpu), eb.configure(fast_path=fast_path):
        x, n = (eb.Tensor(t, gpu) for t in operands)
        picked = x[KNOWN[name](x, n)]
        assert (eb.stats().bytes_to_host, eb.stats().launches) == (0, 0)
        assert_identical(picked, expected)
        assert eb.stats().launches and not eb.stats().fallback_ops
        with pytest.raises(IndexError):
            x[:4][KNOWN[name](x, n)]


def test_a_repeated_op_follows_the_range_of_its_operand(gpu):
    x, n = eb.Tensor(torch.arange(5.0), gpu), eb.Tensor(torch.tensor([-7, 104]), gpu)
    for _ in range(2):
        eb.reset_stats()
        picked = x[n.clamp(0, 3) + 1]
        assert eb.stats().bytes_to_host == 0
        assert picked.tolist() == [1, 4]
        assert eb.stats().launches and not eb.stats().fallback_ops
        with pytest.raises(IndexError):
            x[n.clamp(0, 4) + 1]


def test_labels_from_the_host_need_no_read_back(gpu, strict):
    logits, labels = torch.randn(3, 4), torch.tensor([3, -100, 0])
    loss = F.cross_entropy(eb.Tensor(logits, gpu), labels)
    assert eb.stats().bytes_to_host == 0
    assert loss.item() == pytest.approx(F.cross_entropy(logits, labels).item())
    with eb.configure(strict=False), pytest.raises(IndexError):
        F.cross_entropy(eb.Tensor(logits, gpu), labels, ignore_index=0)


def test_a_small_index_is_fetched_once(gpu):
    x, picks = eb.Tensor(torch.ones(3, 2), gpu), eb.Tensor(torch.tensor([2, 0]), gpu) + 0
    assert len([x[picks] for _ in range(5)]) == 5
    assert eb.stats().bytes_to_host == picks.nbytes
    picks += 1
    with pytest.raises(IndexError):
        x[picks]


def _divisor(k):
    return 1 if k in (0, -1) else k  # native torch dies of the least integer over -1


def _overwritten(a, b, k):
    a = a.clone()
    a[1:3] = b[:2]
    return a


def _updated_twice(a, b, k):
    a = a.clone()
    torch._foreach_add_([a, a], k)
    return a


INTEGER_OPS = [
    lambda a, b, k: a + k,
    lambda a, b, k: a - b,
    lambda a, b, k: a * b,
    lambda a, b, k: -a * k,
    lambda a, b, k: a % _divisor(k),
    lambda a, b, k: a.fmod(_divisor(k)),
    lambda a, b, k: a // _divisor(k),
    lambda a, b, k: a.div(_divisor(k), rounding_mode="trunc"),
    lambda a, b, k: a.clamp(k, k + 5),
    lambda a, b, k: a.minimum(b).abs(),
    lambda a, b, k: torch.where(a < b, b, k),
    lambda a, b, k: ((a == k) | ~(a >= b)).long(),
    lambda a, b, k: (a * 50).to(torch.int8).long(),
    lambda a, b, k: a.to(torch.uint8).long() & b,
    lambda a, b, k: a.view(torch.int32)[1::2].long(),
    lambda a, b, k: (a * 0.7).long(),
    lambda a, b, k: a.cumsum(0),
    lambda a, b, k: a.argsort() + a.amax(),
    lambda a, b, k: a.roll(k),
    lambda a, b, k: a.scatter_add(0, b % 4, a),
    lambda a, b, k: torch.arange(k, k - 8, -2),
    _overwritten,
    _updated_twice,
]
STEPS = st.tuples(st.sampled_from(INTEGER_OPS), st.integers(0, 9), st.integers(-9, 9))


@settings(max_examples=150, deadline=None, database=None, derandomize=True)
@given(steps=st.lists(STEPS, min_size=1, max_size=6))
def test_a_range_holds_the_true_values(steps):
    def run(unknown):
        values = [unknown, torch.arange(4)]
        for function, other, number in steps:
            values.append(function(values[-1], values[other % len(values)], number))
        return values[-1]

    gpu, unknown = require_device("vulkan"), torch.tensor([-(2**63), -3, 77, 2**63 - 1])
    expected = run(unknown)
    with eb.backend(gpu), eb.configure(strict=True):
        ours = run(eb.Tensor(unknown, gpu))
    low, high = pending_range(ours)
    assert low <= expected.min().item() <= expected.max().item() <= high
