"""On the CPU, large gathers fuse with what reads them."""

import pytest
import torch
import torch.nn.functional as F

import eagerbackend as eb
from eagerbackend._ops.indexing import FEWEST_MOVED
from tests.codegen.test_contractions import whole
from tests.planning import CPU, kernels_of
from tests.support import assert_identical, check_kernel

MANY = FEWEST_MOVED + 37


def exactly(program, *operands):
    """`strict` allows library calls, which would test no kernel."""
    check_kernel(program, *operands, rtol=0, atol=0)
    assert not eb.stats().library_calls


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.bool])
def test_elements_and_rows(dtype):
    x, index = whole(300, 37).to(dtype), torch.randint(-300, 300, (MANY,))
    exactly(lambda x, i: (x[:, 3][i], x[i[:4000]], x.t()[:, i[:4000]], x[i, i % 37]), x, index)


@pytest.mark.parametrize("row", [2, 3, 4, 9])
def test_short_rows(row):
    x, index = whole(40, 30, row), torch.randint(-30, 30, (MANY // 2, 2))
    exactly(lambda x, i: (x[i[:, 0], i[:, 1]], x[0][i] * 2), x, index)


def test_gather_and_index_select():
    x, index = whole(500, 301), torch.randint(301, (500, 270))
    exactly(lambda x, i: (x.gather(1, i), x.gather(0, i), x.t().gather(1, i.t()) * 2), x, index)
    rows = torch.randint(301, (600,), dtype=torch.int32)
    exactly(lambda x, i: (x.index_select(0, i), x.index_select(-1, i).sum(0)), x, rows)


def test_a_gather_fuses_into_a_reduction():
    h, (a, b) = whole(900, 32), torch.randint(900, (2, 5000))
    exactly(lambda h, a, b: (h[a] * h[b]).sum(1), h, a, b)
    exactly(lambda h, a, b: (F.embedding(a, h) * F.embedding(b, h)).sum(1), h, a, b)
    assert eb.stats().launches == 2


def test_sources_that_are_copies_or_change():
    def program(x, i):
        padded, rolled = F.pad(x, (2, 3))[i], x.roll(1, 0)
        before = x[i]
        x.mul_(2)
        x[1:] += x[i[:599]]
        return padded, rolled[i] + rolled, before + x[i], x[i] * x[0, :, None].t()

    exactly(program, whole(600, 300), torch.randint(600, (600,)))


def test_a_gather_in_the_epilogue_of_a_product():
    operands = whole(600, 20), whole(20, 300), whole(50, 300), torch.randint(50, (600,))
    exactly(lambda a, b, table, i: a @ b + table[i], *operands)


@pytest.mark.parametrize("is_pending", [False, True])
def test_a_bad_index_raises_at_the_call(is_pending):
    x, index = eb.Tensor(torch.ones(9)), torch.zeros(MANY, dtype=torch.int64)
    index[-1] = 9
    index = eb.Tensor(index) * 1 if is_pending else eb.Tensor(index)
    for call in (
        lambda: x[index],
        lambda: x.gather(0, index),
        lambda: x.index_put((index,), index.float(), accumulate=True),
        lambda: x.index_select(0, index),
        lambda: x.clone().index_add_(0, index, index.float()),
        lambda: x.scatter_add(0, index, index.float()),
        lambda: x.scatter_reduce(0, index, index.float(), "amax"),
        lambda: (
            x.long()[:, None].repeat(1, 16).scatter_add(0, *[index[:, None].expand(-1, 16)] * 2)
        ),
    ):
        with pytest.raises((IndexError, RuntimeError), match="out of"):
            call()
    assert_identical(x[index - 9], torch.ones(MANY))


@pytest.mark.parametrize("factor", [1, 2, 3, 9])
def test_shuffles_flips_and_repeats(factor):
    def program(x):
        image = F.pixel_shuffle(x + 1, factor)
        turned = F.pixel_unshuffle(image.flip(2, 3), factor).rot90(1, (2, 3))
        return image, turned.repeat(2, 1, 1, 3), F.channel_shuffle(x, factor) * 2

    for order in torch.contiguous_format, torch.channels_last:
        exactly(program, whole(2, 2 * factor**2, 5, 37).contiguous(memory_format=order))
    assert not eb.stats().library_calls


@pytest.mark.parametrize(
    ("kind", "dtype"), [("amin", torch.float32), ("amax", torch.int64), ("sum", torch.int32)]
)
def test_threads_share_a_scatter_whose_order_does_not_matter(kind, dtype):
    def program(x, i, terms):
        own = x.scatter_reduce(0, i, terms, kind, include_self=False)
        return own, x[::2].scatter_reduce_(0, i // 2, terms, kind), x

    for size in 10, 20_000:
        x, terms = ((torch.randn(n) * 99).to(dtype) for n in (size, MANY))
        terms[[5, -1]] = torch.nan if dtype.is_floating_point else 1000
        exactly(program, x, torch.randint(size - 2, (MANY,)), terms)


def test_sums_of_floats_keep_torchs_order():
    def page_rank(rank, source, target):
        for _ in range(2):
            rank = 0.15 + 0.85 * torch.zeros_like(rank).index_add_(0, target, rank[source] / 9)
        return rank

    exactly(page_rank, torch.rand(999), *torch.randint(999, (2, MANY)))


@pytest.mark.parametrize("bad", [-1, 9, -(2**63), 2**63 - 1])
def test_a_bad_index_among_many_that_are_good(bad):
    x, index = eb.Tensor(torch.ones(9)), torch.randint(9, (MANY,))
    x.gather(0, eb.Tensor(index))
    index[777] = bad
    with pytest.raises(RuntimeError, match="out of"):
        x.gather(0, eb.Tensor(index))


@pytest.mark.quick
def test_all_threads_gather_what_one_scatters():
    def kinds(reduce):
        def program(x, source, target):
            return x.scatter_reduce(0, target, x[source] + 1, reduce)

        kernels = kernels_of(program, whole(999), *torch.randint(999, (2, MANY)), target=CPU)
        gathers = [k for k in kernels if any(n.op == "load" and n.args for n in k.nodes)]
        return len(gathers), gathers[0].is_scattered, any(map(is_join, kernels))

    def is_join(kernel):
        return any(node.op == "reduce" for node in kernel.nodes)

    assert kinds("sum") == (1, False, False) and kinds("amin") == (1, False, True)


SPOILERS = {
    "a kernel": lambda index: index.add_(1),
    "a view": lambda index: index.data[5:6].fill_(9),
    "torch": lambda index: index.index_fill_(0, torch.tensor([5]), 9),
    "numpy": lambda index: index.numpy().fill(9),
    "a draw": lambda index: index.random_(99),
}


@pytest.mark.parametrize("spoiler", SPOILERS)
def test_an_index_that_has_passed_is_checked_again_once_it_changes(spoiler):
    x, index = eb.Tensor(torch.ones(9)), eb.Tensor(torch.randint(9, (MANY,)))
    for _ in range(4):
        assert x.gather(0, index).sum() == MANY
    with pytest.raises(RuntimeError, match="out of"):
        x[:8].gather(0, index)
    x.gather(0, index), x.gather(0, index)
    eb.synchronize()
    SPOILERS[spoiler](index)
    eb.synchronize()
    for _ in range(2):
        with pytest.raises(RuntimeError, match="out of"):
            x.gather(0, index)
