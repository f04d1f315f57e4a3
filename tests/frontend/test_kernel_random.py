"""Random numbers that kernels draw themselves."""

import functools
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import eagerbackend as eb
from eagerbackend._core.threefry import threefry
from tests.support import DEVICES, assert_identical, assert_same, plain, require_device

COUNT = 1 << 18
SIGMAS = 4.5


@pytest.fixture(autouse=True)
def in_kernels():
    with eb.configure(kernel_random=True):
        yield


def drawn(device, draw, seed=0, **options):
    """`strict` lets torch draw, which would test no kernel."""
    torch.manual_seed(seed)
    with eb.backend(device), eb.configure(strict=True, **options):
        values = plain(draw())
    assert not eb.stats().fallback_ops
    return values


def assert_even(bins, count):
    """By Pearson's test, from both sides."""
    seen = torch.bincount(bins.flatten(), minlength=count).double()
    chi2 = ((seen - seen.mean()) ** 2).sum() / seen.mean()
    assert len(seen) == count
    assert abs(chi2 - (count - 1)) < SIGMAS * math.sqrt(2 * (count - 1))


def test_the_generator_gives_its_authors_known_answers():
    def words(*given):
        return [x.item() % 2**32 for x in threefry(*torch.tensor(given).int())]

    assert words(0, 0, 0, 0) == [0x6B200159, 0x99BA4EFE]
    assert words(0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344) == [0xC4923A9C, 0x483DF7A0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("kind", ["rand", "randn"])
def test_even_alone_beside_neighbours_and_across_draws(device, kind, dtype):
    a, b = drawn(device, lambda: [getattr(torch, kind)(COUNT, dtype=dtype) for _ in "ab"])
    assert a.dtype is dtype
    if kind == "randn":
        assert 4 < a.abs().max() < 6
        a, b = torch.special.ndtr(a.double()), torch.special.ndtr(b.double())
    assert_even((a * 4096).long(), 4096)
    coarse = (a * 32).long()
    assert_even(coarse[::2] * 32 + coarse[1::2], 1024)
    assert_even(coarse * 32 + (b * 32).long(), 1024)


def test_a_normal_number_is_box_and_mullers_to_its_last_places(device):
    normal = drawn(device, lambda: torch.randn(COUNT))
    torch.manual_seed(0)
    key, place = torch.randint(-(2**31), 2**31, (2,)).int(), torch.arange(COUNT).int()
    first, second = threefry(place, 0, *key)
    share = ((first & 2**31 - 1).float() + 0.5).double() / 2**31
    exact = (-2 * share.log()).sqrt() * (second.double() * math.pi / 2**32).sin()
    assert_same(normal, exact.float(), rtol=5e-7, atol=0)
    assert_identical(drawn(device, lambda: torch.randn(COUNT), verify=True), normal)


def test_ranges_integers_and_coins(device):
    def draw():
        odds = torch.linspace(0, 1, 3).repeat(COUNT // 4, 1)
        return (
            torch.empty(COUNT, dtype=torch.bfloat16).uniform_(2, 3),
            torch.randint(-3, 997, (COUNT,)),
            torch.zeros(COUNT).normal_(5, 2),
            F.dropout(torch.ones(COUNT), 0.25),
            torch.bernoulli(odds),
            [torch.ones(999).bernoulli_(p).mean() for p in (0, 1)],
        )

    narrow, whole, normal, dropped, coins, sure = drawn(device, draw)
    error = SIGMAS / math.sqrt(COUNT)
    assert narrow.min() == 2 and narrow.max() < 3 and abs(narrow.double().mean() - 2.5) < 0.02
    assert_even(whole + 3, 1000)
    assert abs(normal.mean() - 5) < 2 * error and abs(normal.std() - 2) < 2 * error
    assert_same(dropped.unique(), torch.tensor([0, 4 / 3]))
    assert abs((dropped == 0).double().mean() - 0.25) < error / 2
    assert_same(coins.mean(0), torch.tensor([0, 0.5, 1]), rtol=2 * error, atol=0)
    assert sure == [0, 1]


def test_a_seed_decides_whatever_the_device_fusion_threads_or_layout():
    def draw():
        return torch.rand(300, 500), torch.randint(9, (777,)), torch.empty(40, 30).t().uniform_()

    expected = drawn("cpu", draw)
    assert not torch.equal(drawn("cpu", draw, seed=1)[0], expected[0])
    for device in DEVICES:
        assert_identical(drawn(require_device(device), draw, fuse=False), expected)
    assert_identical(drawn("cpu", draw, verify=True), expected)
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        rows = drawn(
            "cpu", lambda: (torch.rand(300, 500), torch.randint(9, (777,)), torch.rand(30, 40))
        )
    finally:
        torch.set_num_threads(threads)
    assert_identical(rows, expected)


def common_draws(place):
    """Those that the matcher takes, in usual and unusual forms."""
    own, made = torch.Generator(place).manual_seed(5), []
    forms = {}, {"generator": own}, {"requires_grad": True}, {"dtype": torch.half}
    for make, size, form in itertools.product((torch.rand, torch.randn), [(7, 3), (4, 0)], forms):
        made.append(make(size, device=place, **form))
    x = made[0].t()
    for _ in range(2):  # Python takes the first call of each op
        made += torch.rand_like(x), torch.randn_like(x, memory_format=torch.contiguous_format)
        made += x.clone().uniform_(), x.clone().normal_(generator=own), x.clone().normal_(0, 2)
        made += x.clone().bernoulli_(0.3), x.clone().bernoulli_(1.0), torch.rand((), device=place)
        made += torch.randint(9, (5,), device=place), torch.randint(-3, 4, (5,), device=place)
        made += *torch.native_dropout(x, 0.3, True), *torch.native_dropout(x, 0.3, False)
    return made, [(t.stride(), t.requires_grad) for t in made], own.get_state()


def test_the_matcher_draws_what_python_does(device):
    draw = functools.partial(common_draws, "cpu")
    assert_identical(drawn(device, draw), drawn(device, draw, fast_path=False))


def test_saved_states_own_generators_and_checkpoints(device):
    own = torch.Generator().manual_seed(3)
    with eb.backend(device):
        state, first = torch.get_rng_state(), torch.randn(50)
        torch.rand(5, generator=own)
        torch.set_rng_state(state)
        other = torch.randn(50, generator=own)
        assert_identical(torch.randn(50), first)
        assert not torch.equal(other, first)
        x = torch.ones(200, requires_grad=True)
        y = checkpoint(lambda x: F.dropout(x) * x, x, use_reentrant=False)
        assert_identical(torch.autograd.grad(y.sum(), x)[0], 2 * y)


def test_a_draw_is_neither_stored_nor_uploaded(device):
    with eb.backend(device), eb.configure(strict=True):
        eb.reset_peak_memory()
        before = eb.memory_info(device).allocated
        (torch.randn(512, 1024) * torch.rand(512, 1024)).sum(1).tolist()
    assert (eb.stats().launches, eb.stats().bytes_to_device) == (1, 0)
    assert eb.memory_info(device).peak - before < 1 << 20
