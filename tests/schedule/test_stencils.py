"""Updates in place that take one pass, and rolls, pads and joins that take none."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import eagerbackend as eb
from eagerbackend._core.kernel import SCHEDULE_WORDS, Geometry
from eagerbackend._ops import shaping
from eagerbackend._schedule import double_buffering
from tests.programs.test_properties import SETTINGS
from tests.support import assert_identical, check_kernel, long_strides, watching_launches


def large_launches(function, *operands):
    """How many launches `function` makes that cover half of the first operand or more."""
    found = []

    def note(kernel, words):
        found.append(math.prod(Geometry.from_words(kernel, words[SCHEDULE_WORDS:]).sizes))

    with watching_launches(note):
        check_kernel(function, *operands, rtol=0, atol=0)
    return sum(2 * points >= operands[0].numel() for points in found)


def diffuse(u, passes):
    for _ in range(passes):
        u[1:-1, 1:-1] += 0.1 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] - 3 * u[1:-1, 1:-1])
        u[0] = 1.0
        u[:, -1] = u[:, -2]
    return u


def jacobi(u, passes):
    for _ in range(passes):
        old = u.clone()
        u[1:-1] = (old[2:] + old[:-2]) / 2
    return u


def periodic(u, passes):
    for _ in range(passes):
        u = u + 0.1 * (u.roll(1, 0) + u.roll(-1, 1) + u.roll(1, 0).roll(1, 1) - 3 * u)
    return u


def padded(u, passes):
    for _ in range(passes):
        wide = F.pad(u[None], (1, 1, 1, 1), mode="replicate")[0]
        u = (wide[2:, 1:-1] + wide[:-2, 1:-1] + wide[1:-1, 2:] + wide[1:-1, :-2]) / 4
        del wide
    return u


@pytest.mark.parametrize("update", [diffuse, jacobi, periodic, padded])
def test_each_update_is_one_pass(update):
    assert large_launches(lambda u: update(u, 4), torch.rand(200, 210)) == 4


def test_an_odd_update_takes_two_passes_and_the_rest_of_the_storage_is_kept():
    def update(base):
        diffuse(base[1, 3:], 3)
        return base

    check_kernel(update, torch.rand(3, 200, 210), rtol=0, atol=0)


def test_stacked_columns_share_a_launch():
    def lorenz(u):
        x, y, z = u.unbind(1)
        return torch.stack([10 * (y - x), x * (28 - z) - y, x * y - 2 * z], 1)

    check_kernel(lorenz, torch.rand(20_000, 3), rtol=0, atol=0)
    assert eb.stats().launches == 1


def test_a_masked_assignment_fuses(device):
    def clip(x):
        y = x * 2
        y[y > 1] = 0.0
        return y + 1

    check_kernel(clip, torch.rand(5, 7), device=device, rtol=0, atol=0)
    assert eb.stats().launches == 1


def test_a_masked_assignment_checks_a_value_of_another_dtype(device):
    x = eb.Tensor(torch.zeros(3, dtype=torch.int8), device)
    with pytest.raises(RuntimeError, match="overflow"):
        x.index_put_((x == 0,), torch.tensor(300))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_nested_tensors_are_joined_by_torch():
    nested = torch.nested.nested_tensor([torch.ones(9000), torch.ones(8000)])
    with eb.backend("cpu"):
        assert torch.cat([nested, nested]).size(0) == 4


def test_a_growing_cache_needs_one_kernel():
    cache = eb.Tensor(torch.rand(100, 512))
    for _ in range(5):
        cache = torch.cat([cache, cache[:1]])
    eb.synchronize()
    assert cache.shape == (105, 512) and eb.stats().compiled_ops == 5 and eb.stats().compiles <= 1


def inside(x, n):
    """One of several windows of the same shape."""
    return x[..., n % 3 : n % 3 + x.shape[-2] - 2, n // 3 % 3 : n // 3 % 3 + x.shape[-1] - 2]


def pad(mode):
    return lambda x, y, n: inside(F.pad(x, (1, 1, n % 3, 2 - n % 3), mode), n)


STEPS = {
    "roll": lambda x, y, n: x.roll(n - 4, n % 3),
    "roll2": lambda x, y, n: x.roll((n % 3 - 1, 1 - n // 3), (1, 2 - n % 3)),
    **{mode: pad(mode) for mode in ("constant", "replicate", "reflect", "circular")},
    "crop": lambda x, y, n: F.pad(x, (n % 3 - 1, 1 - n % 3, -1, 1), value=n),
    "cat": lambda x, y, n: torch.cat([x[..., n:], y[..., :1], x[..., :n]], -1)[..., 1:],
    "stack": lambda x, y, n: torch.stack([x, y], n % 4).select(n % 4, n % 2),
    "clone": lambda x, y, n: x.clone(),
    "flip": lambda x, y, n: x.transpose(1, 2).contiguous().transpose(1, 2),
    "row": lambda x, y, n: x - y[:, n % 4 : n % 4 + 1],
    "flat": lambda x, y, n: (x.reshape(-1) - y.reshape(-1)).view(x.shape),
    "add": lambda x, y, n: x + y,
    "sum": lambda x, y, n: x - y.amax(n % 3, keepdim=True),
    "add_": lambda x, y, n: x.add_(y * 1),
    "edge": lambda x, y, n: x.select(n % 3, -(n % 2)).fill_(n).sum() * 0 + x,
    "channels": lambda x, y, n: (x[..., ::2].neg_(), x[..., 1::2].add_(n), x)[2],
    "stencil": lambda x, y, n: (inside(x, 4).copy_(inside(x, n) - inside(y, n + 4)), x)[1],
    "stencil_": lambda x, y, n: (inside(x, n).add_(inside(x, n + 1) - inside(x, 4)), x)[1],
    "shift_": lambda x, y, n: x.sub_(x.roll(1, n % 3)),
}
NUMBER = st.integers(0, 8)
PROGRAMS = st.lists(
    st.tuples(st.sampled_from(sorted(STEPS)), NUMBER, NUMBER, NUMBER), min_size=3, max_size=12
)


def run(program, put, shape=(2, 21, 24)):
    """Only the latest few results stay alive. All are whole numbers, and so exact."""
    values = (torch.arange(2 * torch.Size(shape).numel()).double() * 7 % 23).view(2, *shape)
    tensors = [*put(values)]
    for name, i, j, n in program:
        tensors = [*tensors[-2:], STEPS[name](tensors[-1 - i % 2], tensors[j % len(tensors)], n)]
    return tensors[-1 - len(program) % 2 :]


@pytest.fixture
def whatever_the_size(monkeypatch):
    monkeypatch.setattr(double_buffering, "FEWEST_POINTS", 1)
    monkeypatch.setattr(shaping, "FEWEST_ELEMENTS", 1)


@settings(SETTINGS, max_examples=SETTINGS.max_examples // 2)
@given(PROGRAMS)
def test_random_stencils(whatever_the_size, program):
    expected = run(program, lambda x: x)
    with eb.configure(strict=True):
        actual = run(program, eb.Tensor)
        assert_identical(actual, expected)
    assert [*map(long_strides, actual)] == [*map(long_strides, expected)]
