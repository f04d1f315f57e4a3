"""Each of torch's random ops, drawn in kernels. Seeds fix the numbers, so no test can flake."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import distributions

import eagerbackend as eb
from tests.frontend.test_kernel_random import COUNT, SIGMAS, assert_even, drawn
from tests.support import assert_identical


@pytest.fixture(autouse=True)
def in_kernels():
    with eb.configure(kernel_random=True):
        yield


def blank(dtype=torch.float32):
    return torch.zeros(COUNT, dtype=dtype)


def assert_shares(places, probabilities):
    expected = probabilities.double() / probabilities.sum() * places.numel()
    seen = torch.bincount(places.flatten(), minlength=len(expected))
    assert ((seen - expected).abs() <= SIGMAS * expected.sqrt()).all()


def from_tensors():
    mean, std = torch.linspace(-3, 3, 512).view(-1, 1), torch.linspace(1, 2, COUNT // 512)
    return (torch.normal(mean, std) - mean) / std


def leaked_slopes():
    x = torch.full((COUNT,), -2.0, requires_grad=True)
    y = F.rrelu(x, 0.25, 0.5, training=True)
    (slopes,) = torch.autograd.grad(y.sum(), x)
    assert torch.equal(y, x * slopes)
    return slopes


def parts(x):
    return torch.view_as_real(x).clone()


CONTINUOUS = {
    "exponential": (lambda: blank().exponential_(3), distributions.Exponential(3)),
    "wide": (lambda: blank(torch.float64).exponential_(), distributions.Exponential(1)),
    "cauchy": (lambda: blank().cauchy_(1, 2), distributions.Cauchy(1, 2)),
    "log_normal": (lambda: blank().log_normal_(0.5, 0.25), distributions.LogNormal(0.5, 0.25)),
    "tensors": (from_tensors, distributions.Normal(0, 1)),
    "out": (lambda: torch.normal(2, blank() + 3, out=torch.zeros(0)), distributions.Normal(2, 3)),
    "complex": (lambda: parts(blank(torch.cfloat).normal_()), distributions.Normal(0, 0.5**0.5)),
    "rrelu": (leaked_slopes, distributions.Uniform(0.25, 0.5)),
}


@pytest.mark.parametrize("name", CONTINUOUS)
def test_continuous_distributions(device, name):
    draw, law = CONTINUOUS[name]
    assert_even((law.cdf(drawn(device, draw).double()) * 256).long().clamp_max(255), 256)


def test_half_types_get_all_of_their_values_and_no_infinite_gumbel_noise(device):
    def draw():
        return blank(torch.bfloat16).uniform_(-1, 1), blank(torch.half).exponential_(2**20)

    weights, waits = drawn(device, draw)
    assert len(weights.unique()) > 2000 and -1 <= weights.min() < weights.max() < 1
    assert waits.min() > 0


def test_geometric_and_gumbel(device):
    odds = torch.tensor([1.0, 2, 5])

    def draw():
        chosen = F.gumbel_softmax(odds.log().expand(COUNT, 3), hard=True).argmax(1)
        return blank(torch.int64).geometric_(0.5), chosen

    tries, chosen = drawn(device, draw)
    assert_shares(tries.clamp_max(5), torch.tensor([0, 8, 4, 2, 1, 1]))
    assert_shares(chosen, odds)


@pytest.mark.parametrize(
    ("dtype", "ends", "low", "high"),
    [
        (torch.bool, (), 0, 2),
        (torch.uint8, (), 0, 256),
        (torch.int8, (-128, None), -128, 128),
        (torch.float32, (), 0, 2**24 + 1),
        (torch.float16, (7,), 0, 7),
        (torch.int64, (), 0, 2**63),
        (torch.int64, (-5, 2**50), -5, 2**50),
        (torch.int64, (-(2**63), None), -(2**63), 2**63),
        (torch.int64, (-(2**62), 2**62), -(2**62), 2**62),
    ],
)
def test_integers_fill_their_range(device, dtype, ends, low, high):
    values, bins = drawn(device, lambda: blank(dtype).random_(*ends)), min(high - low, 64)
    assert low <= values.min().item() and values.max().item() < high
    assert_even(((values.double() - low) / float(high - low) * bins).long(), bins)


@pytest.mark.parametrize(("count", "replacement"), [(1, False), (2, False), (3, True)])
def test_multinomial_follows_the_weights(device, count, replacement):
    weights = torch.tensor([0, 3e37, 1e37, 0, 3e38, 0])  # whose sum is over float32's largest

    def draw():
        return torch.multinomial(weights.repeat(COUNT // 8, 1), count, replacement)

    chosen, shares = drawn(device, draw), weights.double() / weights.double().sum()
    assert_shares(chosen if replacement else chosen[:, 0], shares)
    if count == 2:
        assert (chosen[:, 0] != chosen[:, 1]).all()
        odds = shares / (1 - shares)
        assert_shares(chosen[:, 1], shares * (odds.sum() - odds))


def test_sampling_from_a_large_vocabulary(device):
    def draw():
        kept = (torch.arange(150_000) % 50_000 == 49_999).half()
        return kept.expand(64, -1).multinomial(1), kept.multinomial(900, replacement=True)

    for tokens in drawn(device, draw):
        assert tokens.unique().tolist() == [49_999, 99_999, 149_999]


def test_permutations(device):
    long, *short = drawn(device, lambda: [torch.randperm(n) for n in (5000, *[3] * 120)])
    assert_identical(long.sort().values, torch.arange(5000))
    assert_even((long // 625) * 8 + torch.arange(5000) // 625, 64)
    assert_even(torch.stack(short).unique(dim=0, return_inverse=True)[1], 6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fused_dropout_and_its_gradient(device, dtype):
    def draw():
        x = torch.randn(COUNT, dtype=dtype, requires_grad=True)
        y, mask = torch.native_dropout(x, 0.2, True)
        ends = [torch.native_dropout(x, p, True)[0] for p in (0, 1)]
        return x, y, mask, torch.autograd.grad(y, x, x)[0], ends

    x, y, mask, grad, ends = drawn(device, draw)
    assert_shares(mask.long(), torch.tensor([1, 4]))
    assert_identical([y, grad, ends], [x * mask * 1.25, y, [x, x * 0]])
    assert_identical(drawn(device, draw, verify=True)[2], mask)


def test_results_have_torchs_dtypes_and_layouts():
    shape_only = torch.ones(3, device="meta")

    def draws():
        x = torch.ones(3, 4, dtype=torch.float64).t() / 2
        results = (
            torch.rand_like(x), torch.randn_like(x, dtype=torch.half), torch.randint_like(x, 2, 5),
            torch.randint(5, ()), torch.randn(0, 2), torch.rand(2, dtype=torch.cfloat),
            x.bernoulli(), x.bernoulli(0.5), torch.bernoulli(x, out=torch.zeros(0).bool()),
            torch.randperm(3), torch.randperm(0), torch.randperm(256, dtype=torch.uint8),
            torch.normal(x, 2), torch.normal(1, x), torch.normal(x.float(), x[0]),
            torch.normal(0, 1, (2, 3)), torch.normal(x, x, out=torch.zeros(0)),
            torch.rand(2, 3, out=torch.zeros(0).half()), torch.randint(4, (2,), out=torch.zeros(2)),
            x.multinomial(2), x[0].multinomial(5, True), x[:0].multinomial(1),
            torch.multinomial(x, 1, out=torch.zeros(0).long()), F.rrelu(x), F.rrelu_(x.clone()),
            F.dropout1d(x), F.alpha_dropout(x, training=True), torch.ops.aten.exponential(x),
            shape_only.multinomial(1),
        )  # fmt: skip
        return [(y.dtype, y.shape, y.stride()) for y in results]

    expected = draws()
    with eb.backend("cpu"):
        assert draws() == expected
    assert not eb.stats().fallback_ops


REFUSED = [
    lambda: torch.empty(3).uniform_(1, 0),
    lambda: torch.empty(3).normal_(0, -1),
    lambda: torch.empty(3).bernoulli_(1.5),
    lambda: torch.empty(3).exponential_(0),
    lambda: torch.empty(3).geometric_(1),
    lambda: torch.empty(3).long().cauchy_(),
    lambda: torch.empty(1).expand(3).uniform_(),
    lambda: torch.bernoulli(torch.full((3,), 2.0)),
    lambda: torch.normal(0, -torch.ones(3)),
    lambda: torch.normal(torch.ones(3), -1),
    lambda: torch.normal(torch.ones(3), torch.ones(2)),
    lambda: torch.randint(3, 3, (2,)),
    lambda: torch.randint(300, (2,), dtype=torch.uint8),
    lambda: torch.rand(3, dtype=torch.int32),
    lambda: torch.randperm(-1),
    lambda: torch.randperm(5000, dtype=torch.half),
    lambda: torch.native_dropout(torch.ones(3), 2, True),
    lambda: torch.tensor([1, -1e-9]).multinomial(1),
    lambda: torch.tensor([1, math.nan]).multinomial(1),
    lambda: torch.tensor([1, math.inf]).multinomial(2, True),
    lambda: torch.tensor([[1.0, 1], [0, 0]]).multinomial(1),
    lambda: torch.ones(2).multinomial(3),
    lambda: torch.ones(2).multinomial(0),
    lambda: torch.ones(2).long().multinomial(1),
    lambda: torch.ones(2, 2, 2).multinomial(1),
]


def test_bad_arguments_get_torchs_errors(device):
    for call in REFUSED:
        with pytest.raises(RuntimeError) as native:
            call()
        with eb.backend(device), pytest.raises(RuntimeError) as ours:
            call()
        assert str(ours.value) == str(native.value)


def test_bad_sizes_are_refused():
    with eb.backend("cpu"):
        torch.randn(3)  # so that the matcher knows it
        for size in (3, -1), (2**62, 8):
            with pytest.raises(RuntimeError):
                torch.randn(size)
