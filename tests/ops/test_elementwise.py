"""Every compiled elementwise op against native torch, in `strict`."""

import itertools

import pytest
import torch
from torch.utils._pytree import tree_leaves

import eagerbackend as eb
from tests.conformance.samples import extremal_values
from tests.op_table import CASES, ordinary_operands
from tests.support import DEVICES, assert_same, check_kernel, long_strides, plain, require_device


@pytest.fixture(params=[*DEVICES, "refbackend"])
def device(request):
    return require_device(request.param)


# Several ops to a test, because kernels compile several times faster in batches.
NAMES = list(CASES)
BATCHES = {
    f"{NAMES[i]}-to-{NAMES[i : i + 10][-1]}": NAMES[i : i + 10] for i in range(0, len(NAMES), 10)
}


def calls(batch):
    return [(name, dtype) for name in BATCHES[batch] for dtype in CASES[name].dtypes]


@pytest.mark.parametrize("batch", BATCHES)
def test_ordinary_values(batch, device, strict):
    operands = {
        (name, dtype): ordinary_operands(CASES[name], dtype) for name, dtype in calls(batch)
    }
    expected = {key: in_vector_body(CASES[key[0]].function, xs) for key, xs in operands.items()}
    for fuse, mode in itertools.product([True, False], [None, device]):
        eb.reset_stats()
        with eb.configure(fuse=fuse), eb.backend(mode):
            actual = {
                key: CASES[key[0]].function(*(x if mode else eb.Tensor(x, device) for x in xs))
                for key, xs in operands.items()
            }
            eb.synchronize()
        assert eb.stats().compiled_ops >= len(operands)
        assert all(eb.device_of(t).type == device for t in tree_leaves(actual))
        assert_same(actual, expected)


def in_vector_body(function, operands):
    """Native torch rounds half types differently in the scalar tail of its loops."""
    count = len(operands[0])
    results = function(*(torch.cat([x, x[: -count % 64]]) for x in operands))
    return tuple(r[:count] for r in results) if isinstance(results, tuple) else results[:count]


def in_scalar_tail(function, operands):
    """With a stride, native torch takes its scalar loop."""
    return function(*(torch.stack([x, x], 1)[:, 0] for x in operands))


def extremal_operands(name, dtype):
    values = torch.tensor(extremal_values(dtype), dtype=dtype)
    if dtype in (torch.int32, torch.int64) and any(
        w in name for w in ("divide", "rem", "mod", "lcm", "gcd")
    ):
        values = values[values != torch.iinfo(dtype).min]  # native torch dies of minimum / -1
    arity = CASES[name].arity
    if "backward" in name:  # a huge gradient only magnifies the rounding of the slope
        grid = torch.cartesian_prod(torch.tensor([1, -0.5, 0]).to(dtype), *[values] * (arity - 1))
    else:
        grid = torch.cartesian_prod(*[values] * arity).reshape(-1, arity)
    return list(grid.repeat(3 if arity == 1 else 1, 1).t().contiguous())


def agrees(actual, expected):
    if not actual.is_floating_point():
        return actual == expected
    rtol, atol = torch.testing._comparison.default_tolerances(actual.dtype)
    return torch.isclose(actual.double(), expected.double(), rtol, atol, equal_nan=True)


@pytest.mark.parametrize("batch", BATCHES)
def test_extremal_values(batch, device, strict):
    """Where torch's vector and scalar loops disagree with each other, either answer is accepted."""
    runs = []
    for name, dtype in calls(batch):
        function, xs = CASES[name].function, extremal_operands(name, dtype)
        runs.append((name, function, xs, function(*(eb.Tensor(x, device) for x in xs))))
    eb.synchronize()
    failures = []
    for name, function, xs, result in runs:
        answers = plain(result), in_vector_body(function, xs), in_scalar_tail(function, xs)
        for actual, vector, scalar in zip(*map(tree_leaves, answers), strict=True):
            assert actual.dtype == vector.dtype
            wrong = ~(agrees(actual, vector) | agrees(actual, scalar))
            if wrong.any():
                failures.append(
                    (name, xs[0].dtype, [x[wrong][0].item() for x in (*xs, actual, vector, scalar)])
                )
    assert not failures, "\n".join(map(str, failures))


@pytest.mark.parametrize("name", ["add", "div", "pow", "lt"])
def test_promotion(name, device, strict):
    dtypes = [torch.bool, torch.uint8, torch.int32, torch.bfloat16, torch.float32, torch.float64]
    function, pairs = getattr(torch, name), []
    for first, second in itertools.permutations(dtypes, 2):
        a, b = torch.tensor([1, 0, 3, 200]).to(first), torch.tensor([1, 2, 1, 3]).to(second)
        for other in (b, b[1]):
            pairs.append(
                (function(eb.Tensor(a, device), eb.Tensor(other, device)), function(a, other))
            )
    eb.synchronize()
    assert_same(*zip(*pairs, strict=True))


LAYOUTS = {
    "transposed": lambda x: x.view(40, 37, 6)[0, :6].expand(37, 6, 6)[:, 0],
    "columns": lambda x: x[: 37 * 6].view(6, 37).t(),
    "stepped": lambda x: x.view(-1, 12)[5:79:2, 1::2],
    "row": lambda x: x[3:9],
    "column": lambda x: x[:37, None],
    "0-d": lambda x: x[7],
    "overlapping": lambda x: x.unfold(0, 6, 2)[:37],
    "outer": lambda x: x[:3].view(3, 1, 1),
}


@pytest.mark.parametrize("first", LAYOUTS)
def test_broadcast_and_strided_operands(first, device, strict):
    x = torch.randn(40 * 37 * 6)
    ours = eb.Tensor(x, device)
    pairs = [[LAYOUTS[first](t) - second(t) for t in (ours, x)] for second in LAYOUTS.values()]
    eb.synchronize()
    for actual, expected in pairs:
        assert_same(actual, expected)
        assert long_strides(actual) == long_strides(expected)


@pytest.mark.parametrize(
    ("dtype", "bits"), [(torch.int32, 31), *((torch.int64, n) for n in (31, 32, 63))]
)
def test_integer_division_is_exact_next_to_a_multiple(dtype, bits):
    top = 2**bits - 1
    b = torch.tensor([1, 2, 3, 7, 46341, top // 3, top - 1, top]).repeat(5)
    a = (top // b * b - torch.tensor([[0], [1]])).repeat(2, 1)
    a[2:], b[::3] = -a[2:] - 1, -b[::3].clamp(min=2)

    def program(a, b):
        return a // b, a % b, a.div(b, rounding_mode="trunc"), a % 1000

    check_kernel(program, a.to(dtype), b.to(dtype))


def test_indices_that_mostly_lie_inside_their_range():
    check_kernel(lambda index: (index % 100, index // 100), torch.arange(-1, 101))


@pytest.mark.parametrize("name", ["add", "pow", "ge", "floor_divide"])
def test_in_place_and_out_forms(name, put, strict):
    def program(put):
        x, y = put(torch.linspace(1, 4, 60).view(6, 10)), put(torch.linspace(0.5, 2, 5))
        out, empty = put(torch.zeros(5, 12, dtype=torch.float64)), put(torch.zeros(0))
        getattr(torch, name)(x[:, :5], y, out=out.t()[::2])
        assert getattr(torch, name)(x.t(), x[:, 0], out=empty) is empty
        view = x[1:, 1::2]
        assert getattr(view, name + "_")(y) is view
        return [x, out, empty], empty.stride()

    with eb.backend(None):
        expected = program(lambda x: x)
    assert_same(program(put), expected)


def test_sequences(device, strict):
    def make():
        ranges = [torch.arange(7), torch.arange(9.0), torch.arange(2**40, 2**40 - 9, -2)]
        spaces = [torch.linspace(-1, 2, steps) for steps in (1, 2, 67)]
        return [*ranges, *spaces, torch.arange(0.5, 3, 0.1), torch.eye(3, 4)]

    with eb.backend(device):
        actual = make()
    assert_same(actual, make())
    assert eb.stats().compiled_ops == len(actual)


def test_foreach_ops_are_fused(put, strict):
    def program(xs):
        ys = torch._foreach_mul(xs, 2.5)
        torch._foreach_addcdiv_(ys, xs, torch._foreach_exp(xs), [0.5, 2.0, -1.0])
        torch._foreach_lerp_(xs, torch._foreach_sqrt(torch._foreach_abs(ys)), 0.25)
        return xs, ys

    with eb.backend(None):
        xs = [torch.randn(n) for n in (3, 40, 67)]
        expected = program([x.clone() for x in xs])
    assert_same(program([put(x) for x in xs]), expected)
    assert eb.stats().launches == 3
