"""Scatters keep torch's order, and on the CPU take in the light work that feeds them."""

import contextlib
import math

import pytest
import torch

import eagerbackend as eb
from tests.codegen.test_contractions import gradients, whole
from tests.ops.test_cpu_indexing import MANY, exactly
from tests.planning import kernels_of
from tests.support import assert_identical, check_error, check_kernel, launches_of

pytestmark = pytest.mark.filterwarnings("ignore:index_reduce")
KINDS = "sum", "prod", "mean", "amax", "amin"


@pytest.mark.parametrize("row", [(), (3,), (2, 4), (17,), (32,), (5, 9)])
def test_sums_into_rows_keep_torchs_order(row):
    count = MANY // torch.Size(row).numel() + 1
    x, index, source = torch.randn(70, *row), torch.randint(70, (count,)), torch.randn(count, *row)
    exactly(lambda x, i, s: (x.index_add(0, i, s), x.index_add_(0, i, s * 2)), x, index, source)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_deposits_of_single_elements(dtype):
    def program(x, i, amounts):
        counts = torch.zeros_like(x).index_put_((i, i % 7), amounts[0], accumulate=True)
        return counts, x.index_put((i, -i % 9), amounts * 2, True)

    exactly(program, whole(50, 9).to(dtype), torch.randint(50, (MANY,)), whole(MANY).to(dtype))
    assert not eb.stats().library_calls


@pytest.mark.parametrize("row", [(3,), (2, 4), (300,)])
def test_gradients_of_picked_rows(row):
    def program(x, i, weights):
        x = x.requires_grad_()
        total = (x[i] * weights).sum() + x[i].sum() + x.view(10, 7, *row)[i % 10, -i % 7].sum()
        return torch.autograd.grad(total, x)

    count = MANY // math.prod(row) + 1
    exactly(program, whole(70, *row), torch.randint(-70, 70, (count,)), whole(count, *row))


def reductions(kind, dim=0):
    def program(x, index, source):
        each = index.view([-1 if d == dim else 1 for d in range(x.dim())]).expand_as(source)
        return [
            (
                x.scatter_reduce(dim, each, source, kind, include_self=keeps),
                x.clone().index_reduce_(dim, index, source, kind, include_self=keeps)
                if kind != "sum"
                else x.scatter_add(dim, each, source),
            )
            for keeps in (True, False)
        ]

    return program


def with_extremes(x):
    if x.is_floating_point():
        x.view(-1)[torch.randint(x.numel(), (4,))] = x.new_tensor(
            [math.nan, math.inf, -math.inf, 0]
        )
    return x


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "dtype, row", [(torch.float32, ()), (torch.float64, (3,)), (torch.int64, (16,))]
)
def test_reductions(kind, dtype, row):
    count = MANY // math.prod(row) + 1
    x, source = (with_extremes((torch.randn(n, *row) * 3).to(dtype)) for n in (count // 2, count))
    exactly(reductions(kind), x, torch.randint(len(x), (count,)), source)
    assert not eb.stats().library_calls


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dim", [0, 1])
def test_reductions_on_a_gpu(gpu, kind, dim):
    x, source = (with_extremes(whole(*shape)).transpose(0, dim) for shape in [(30, 7), (41, 7)])
    check_kernel(reductions(kind, dim), x, torch.randint(30, (41,)), source, device=gpu)


@pytest.mark.parametrize("kind", KINDS)
def test_reductions_in_narrow_types(device, kind):
    for dtype in torch.bool, torch.uint8, torch.bfloat16:
        operands = whole(9, dtype=dtype), torch.randint(9, (20,)), whole(20, dtype=dtype)
        if (kind, dtype) != ("mean", torch.bool):  # which torch refuses
            x, index, source = (eb.Tensor(t, device) for t in operands)
            assert_identical(
                x.scatter_reduce(0, index, source, kind, include_self=False),
                operands[0].scatter_reduce(0, *operands[1:], kind, include_self=False),
            )


@pytest.mark.parametrize("kind", ["prod", "amin", "mean", "sum", "amax"])
def test_long_thin_reductions_on_a_gpu(gpu, kind):
    """A third of the places are one, whose run crosses blocks on each level."""
    index, source = torch.randint(3000, (40_001,)), whole(40_001, 3)
    index[::3], source = 7, source.sign() if kind == "prod" else source
    check_kernel(reductions(kind), whole(3001, 3), index, with_extremes(source), device=gpu)


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32, torch.bfloat16])
def test_long_scatters_whose_columns_have_their_own_places(gpu, dtype):
    def program(x, index, source):
        written = x.scatter(1, index, source), x.scatter(1, index, 5)
        return *written, x.scatter_add(1, index, source), x[0].index_put((index,), source)

    operands = (
        whole(2, 900, dtype=dtype),
        torch.randint(899, (2, 5003)),
        whole(2, 5003, dtype=dtype),
    )
    with one_thread():  # or torch's last write is any thread's
        check_kernel(program, *operands, device=gpu, rtol=0, atol=0)


@contextlib.contextmanager
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@pytest.mark.quick
def test_ten_times_the_places_need_few_more_kernels():
    def kernels(count):
        operands = whole(99), torch.randint(99, (count,)), whole(count)
        return set(kernels_of(lambda x, i, s: x.index_add(0, i, s), *operands, target="vulkan"))

    assert len(kernels(900_000) - kernels(90_000)) <= 3


@pytest.mark.filterwarnings("ignore:The reduce argument")
@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.bfloat16, torch.float16])
def test_narrow_types_round_as_torchs_do_on_a_gpu(gpu, dtype):
    def program(x, index, source):
        each = index.unsqueeze(1).expand_as(source).contiguous()
        kinds = ["sum", "amax", "amin"] + ["mean"] * (dtype != torch.bool)
        return (
            [x.scatter_reduce(0, each, source, kind, include_self=False) for kind in kinds],
            [x.scatter(0, each, source, reduce="add"), x.scatter(0, each, -1, reduce="multiply")],
            [x.index_add(0, index, source), x[:, 0].index_add(0, index, source[:, 0])],
            x.index_put((index,), source, True) if dtype != torch.bool else x,
        )

    x, source = (torch.randn(n, 3).mul(9).to(dtype) for n in (5, 90))
    check_kernel(program, x, torch.randint(4, (90,)), source, device=gpu)


@pytest.mark.parametrize("row", [16, 23, 48])
def test_messages_are_not_stored(row):
    def program(h, sources, targets, weights):
        return h.index_add_(0, targets, (weights[sources] * 3).relu() * weights[targets])

    h, weights, ends = torch.randn(900, row), torch.randn(900, row), torch.randint(900, (2, 9000))
    exactly(program, h, *ends, weights)
    assert eb.stats().launches == 1


def test_what_must_not_join_a_scatter():
    def program(x, i, source):
        own = x.index_add_(0, i, x[i] * 2).clone()
        kept = source + 1
        x.scatter_add_(0, i, kept)
        x.scatter_reduce_(0, i, x.flip(0) - 1, "amax")
        chained = torch.zeros_like(x).index_add_(0, i, x.index_add(0, i, source) * 2)
        x.index_add_(0, i, source.mul_(2))
        return own, kept, chained, x, source, x.index_add(0, i, source.cumsum(0) - source.sum())

    exactly(program, whole(MANY), torch.randint(MANY, (MANY,)), whole(MANY))


def test_gradients_of_a_softmax_over_edges():
    def gradient(scores, target):
        scores = scores.requires_grad_()
        top = scores.new_zeros(999).scatter_reduce(0, target, scores, "amax", include_self=False)
        weights = (scores - top[target]).exp()
        shares = weights / scores.new_zeros(999).scatter_add(0, target, weights)[target]
        return torch.autograd.grad(shares.square().sum(), scores)

    check_kernel(gradient, torch.randn(MANY), torch.randint(999, (MANY,)))
    assert [*eb.stats().library_calls] == ["aten.scatter.value"]  # in the gradient of amax


@pytest.mark.parametrize("kind", ["sum", "mean", "max", "min", "prod"])
def test_segments(gpu, kind):
    def program(x, lengths, offsets):
        def both(x):
            whole_rows = torch.segment_reduce(x, kind, lengths=lengths, axis=1)
            return whole_rows + torch.segment_reduce(x, kind, offsets=offsets, axis=1, initial=1)

        return both(x) if kind == "prod" else gradients(both)(x)

    lengths, offsets = torch.tensor([[3, 0, 6], [1, 7, 1]]), torch.tensor([[1, 4, 4, 8]] * 2)
    check_kernel(program, with_extremes(whole(2, 9, 5)), lengths, offsets.int(), device=gpu)
    check_error(
        lambda x, n: torch.segment_reduce(x, kind, lengths=n), whole(8), lengths[0], device=gpu
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("tokens", [(33,), (3, 700), (4100,)])
def test_runs_of_an_embeddings_gradient_have_their_own_threads_and_torchs_order(gpu, tokens, dtype):
    def backward(grad, index):
        return torch.ops.aten.embedding_dense_backward(grad, index, 500, 2, False)

    index = (torch.rand(tokens) ** 4 * 500).long()
    grad = torch.randn(*tokens, 130).to(dtype)
    with launches_of() as launches:
        check_kernel(backward, grad, index, device=gpu, rtol=0, atol=0)
    scatters = [groups for kernel, groups in launches if kernel.first("bounded")]
    assert sum(scatters) * 256 >= grad.numel()


def test_the_last_of_a_run_of_writes_wins(gpu):
    index, rows = torch.randint(40, (300,)), torch.randn(2, 300, 9)
    with launches_of() as launches:
        operands = torch.randn(2, 50, 9), index, rows
        check_kernel(lambda x, *rest: x.index_copy(1, *rest), *operands, device=gpu, rtol=0, atol=0)
    assert any(kernel.first("bounded") for kernel, _ in launches)


def test_a_million_values_are_added_by_many_workgroups_and_always_alike(gpu):
    index, values = torch.randint(1000, (1_000_000,)), torch.randn(1_000_000)
    operands = [eb.Tensor(x, gpu) for x in (torch.zeros(1000), index, values)]
    with launches_of() as launches, eb.configure(strict=True):
        first, second = (eb.to_torch(operands[0].index_add(0, *operands[1:])) for _ in range(2))
    exact = torch.zeros(1000, dtype=torch.float64).index_add(0, index, values.double())
    torch.testing.assert_close(first, exact.float(), rtol=1e-5, atol=1e-4)
    assert torch.equal(first, second)
    assert sum(groups for _, groups in launches) >= 16 * len(launches)
