"""Random programs of views, writes, arithmetic, reductions and reads, against native torch.

The values are small whole numbers, so that every result is exact in any order of summation.
Set PROPERTY_EXAMPLES for a long run with fresh seeds.
"""

import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import eagerbackend as eb
from eagerbackend._ir.overlap import overlaps_itself
from eagerbackend._ir.recipe import Layout
from tests.support import SETTINGS, assert_identical, long_strides


def dim(x, n):
    return n % max(x.dim(), 1)


def fitted(x, other):
    """`other` if it broadcasts to `x`, or else a view of it that does."""
    while other.dim() > x.dim():
        other = other[0]
    for d in range(-other.dim(), 0):
        other = other.narrow(d, 0, x.shape[d] if other.shape[d] >= x.shape[d] else 1)
    return other


def writable(x):
    """Native results depend on thread timing if a target overlaps itself."""
    return x.clone() if overlaps_itself(Layout(x.dtype, x.shape, x.stride())) else x


def scatter_(x, y, n):
    source, d = fitted(x, y).expand_as(x).to(x.dtype) * 2 - n, dim(x, n)
    index = (torch.arange(x.shape[d]) * n % x.shape[d]).view(-1, *[1] * (x.dim() - d - 1))
    kind = ["sum", "amax", "amin"][n % 3]
    return writable(x).scatter_reduce_(d, index.expand_as(x), source, kind, include_self=n > 3)


STEPS = {
    "transpose": lambda x, y, n: x.transpose(0, dim(x, n)),
    "slice": lambda x, y, n: x[n % 2 :: 1 + n % 3] if x.dim() and len(x) > 1 else x[None],
    "columns": lambda x, y, n: x[..., n % 2 :] if x.dim() and x.shape[-1] > 1 else x[..., None],
    "select": lambda x, y, n: x.select(dim(x, n), -1),
    "flatten": lambda x, y, n: x.flatten(dim(x, n)),
    "reshape": lambda x, y, n: x.reshape(2 + n % 3, -1),
    "expand": lambda x, y, n: x.unsqueeze(dim(x, n)).expand(2, *x.shape[:-1], -1, -1),
    "diagonal": lambda x, y, n: x.diagonal(),
    "unfold": lambda x, y, n: x.unfold(dim(x, n), 2, 1 + n % 2),
    "t_": lambda x, y, n: x.transpose_(0, -1),
    "add": lambda x, y, n: x + fitted(x, y),
    "outer": lambda x, y, n: x.reshape(-1)[:5, None] - y.reshape(-1)[:7],
    "scale": lambda x, y, n: (x * n).clamp(-50, 50),
    "where": lambda x, y, n: torch.where(x > n, x, fitted(x, y)),
    "clone": lambda x, y, n: x.clone(),
    "contiguous": lambda x, y, n: x.contiguous(),
    "cast": lambda x, y, n: x.to([torch.float32, torch.int64, torch.float64][n % 3]),
    "full": lambda x, y, n: torch.full_like(x, n),
    "add_": lambda x, y, n: writable(x).add_(fitted(x, y)),
    "neg_": lambda x, y, n: writable(x).neg_(),
    "fill_": lambda x, y, n: writable(x).fill_(n),
    "copy_": lambda x, y, n: writable(x).copy_(fitted(x, y)),
    "out": lambda x, y, n: torch.sub(fitted(x, y).expand_as(x), n, out=writable(x)),
    "sum": lambda x, y, n: x.sum(dim(x, n), keepdim=n > 4).clamp(-50, 50),
    "amax": lambda x, y, n: x.amax(dim(x, n), keepdim=n > 2),
    "argmin": lambda x, y, n: x.argmin(dim(x, n)),
    "centre": lambda x, y, n: writable(x).sub_(x.amin(dim(x, n), keepdim=True)),
    "product": lambda x, y, n: (x @ x.mT if n % 2 else x.mT @ x).clamp(-50, 50),
    "cat": lambda x, y, n: torch.cat([x, fitted(x, y).expand_as(x)], dim(x, n))[..., :40],
    "pad": lambda x, y, n: F.pad(x, (n % 3, n % 4 - 1), value=n)[..., :40],
    "scatter_": scatter_,
    "fallback": lambda x, y, n: x.median(dim(x, n), keepdim=True).values.expand_as(x).clone(),
    "scan_": lambda x, y, n: writable(x).cumsum_(dim(x, n)).clamp_(-50, 50),
    "read": lambda x, y, n: x.tolist(),
    "numpy": lambda x, y, n: writable(x).numpy().fill(n),
    "drop": None,
}
NUMBER = st.integers(0, 9)
PROGRAMS = st.lists(
    st.tuples(st.sampled_from(sorted(STEPS)), NUMBER, NUMBER, NUMBER), min_size=5, max_size=30
)


def run(program, put):
    values = torch.arange(216.0) * 7 % 23 - 11
    tensors = [put(values[:36].view(6, 6).clone()), put(values.view(3, 4, 18).clone()) + 1]
    tensors.append(values[:6].clone())  # a plain one
    log = []
    for name, i, j, n in program:
        if name == "drop":
            tensors = [t for k, t in enumerate(tensors) if k != i % len(tensors)] or tensors
            continue
        try:
            result = STEPS[name](tensors[-1 - i % len(tensors)], tensors[j % len(tensors)], n)
        except (RuntimeError, IndexError, ValueError) as error:
            result = type(error)
        (tensors if isinstance(result, torch.Tensor) else log).append(result)
        del result
    return tensors, log


def aliasing(tensors):
    return [[torch._C._is_alias_of(a, b) for a in tensors] for b in tensors]


def check_program(program, device, mode=False):
    expected, expected_log = run(program, lambda x: x)
    with eb.backend(device if mode else None):
        actual, log = run(program, lambda x: eb.to(x, device))
    eb.synchronize()
    assert log == expected_log
    assert_identical(actual, expected)
    assert [*map(long_strides, actual)] == [*map(long_strides, expected)]
    assert aliasing(actual) == aliasing(expected)


@SETTINGS
@given(PROGRAMS, st.booleans())
def test_random_programs(device, program, mode):
    # Python alone; then the fast path, as it learns the program and once it knows it.
    for fast_path in (False, True, True):
        with eb.configure(fast_path=fast_path):
            check_program(program, device, mode)
    assert eb.stats().launches > 0 or any(name == "drop" for name, *_ in program)


@st.composite
def large_views(draw):
    """Pairs of views too large to be their own stand-ins."""
    shape = draw(st.lists(st.sampled_from([1, 1, 2, 9, 40, 41]), min_size=2, max_size=4))
    views = []
    for _ in range(2):
        order = draw(st.permutations(range(len(shape))))
        steps = [draw(st.sampled_from([0, 1, 1, 1, 2])) for _ in shape]
        strides, stride = [0] * len(shape), 1
        for d in order:
            strides[d] = stride * steps[d]
            stride *= max(shape[d] * steps[d], 1)
        views.append((shape, strides, stride))
    return views


@settings(SETTINGS, max_examples=5 * SETTINGS.max_examples)
@given(large_views())
def test_result_strides_are_native(views):
    functions = [
        torch.add,
        lambda a, b: a.clone(),
        lambda a, b: a.double() * b[0],
        lambda a, b: torch.where(a > 0, a, b),
        lambda a, b: a.masked_fill(b > 0, 1),
        lambda a, b: torch.zeros_like(a),
        lambda a, b: a.softmax(0),
        lambda a, b: a.sum(1, keepdim=True),
    ]
    native = [torch.zeros(size).as_strided(shape, strides) for shape, strides, size in views]
    ours = [
        eb.Tensor(torch.zeros(size)).as_strided(shape, strides) for shape, strides, size in views
    ]
    with eb.configure(strict=True):
        for function in functions:
            assert long_strides(function(*ours)) == long_strides(function(*native))
