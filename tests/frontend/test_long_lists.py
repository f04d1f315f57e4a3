"""Ops on lists cost time and memory in proportion to the list, however long it grows."""

import pytest
import torch
from torch.nn.utils import clip_grad_norm_, parameters_to_vector
from torch.nn.utils.rnn import pad_sequence

import eagerbackend as eb
from eagerbackend._core.sizes import Guards, substitution
from eagerbackend._frontend.binding import builder
from eagerbackend._frontend.schema import MOST_PIECES
from eagerbackend._schedule import sizing
from tests.support import assert_identical, assert_same, long_strides, run_python

LONG = MOST_PIECES + 21


def alike(count=LONG, shape=(2, 3)):
    return [torch.full(shape, float(i)) for i in range(count)]


def ragged(count=LONG):
    return [torch.full((1 + i * i % 37,), float(i)) for i in range(count)]


def table(*shape):
    return torch.arange(torch.Size(shape).numel()).float().view(shape)


def with_plain(pieces):
    with eb.backend(None):
        return [torch.ones(2, 3) if i % 3 else piece for i, piece in enumerate(pieces)]


def images(*last):
    pieces = table(LONG, 2, 4, 5, 3).permute(0, 1, 4, 2, 3).unbind()
    return torch.cat([*pieces, *last], 1)


def gradient(function, *operands):
    result = function(*(x.requires_grad_() for x in operands))
    result.backward(table(*result.shape))
    return [x.grad for x in operands]


JOINS = {
    "rows": lambda: torch.cat(alike()),
    "columns": lambda: torch.cat(alike(), -1),
    "ragged": lambda: torch.cat(ragged()),
    "stacked": lambda: [torch.stack(alike(), dim) for dim in range(3)],
    "numbers": lambda: torch.stack(alike(shape=())),
    "steps": lambda: torch.stack(table(2, LONG, 3).unbind(1), 1),
    "steps backwards": lambda: torch.stack(table(2, LONG, 3).unbind(1)[::-1]),
    "one piece again": lambda: torch.cat([table(2, 3)] * LONG),
    "some plain": lambda: torch.cat(with_plain(alike())),
    "some empty": lambda: torch.cat([torch.ones(0), *alike(), torch.ones(0, 3), *alike(3)]),
    "all empty": lambda: torch.cat(alike(shape=(0, 3))),
    "mixed dtypes": lambda: torch.cat([*(x.long() for x in alike()), *alike(20)]),
    "channels last": images,
    "but for one": lambda: images(torch.ones(2, 1, 4, 5)),
    "kin": lambda: [join(alike()) for join in (torch.hstack, torch.dstack, torch.column_stack)],
    "empty out": lambda: torch.stack(alike(), 1, out=torch.empty(0)),
    "strided out": lambda: torch.cat(alike(), out=torch.zeros(3, 2 * LONG).t()),
    "block_diag": lambda: torch.block_diag(*alike()),
    "pad_sequence": lambda: pad_sequence(ragged()),
    "parameters_to_vector": lambda: parameters_to_vector(alike()),
    "cat's gradient": lambda: gradient(lambda *x: torch.cat(x), *ragged()),
    "unbind's gradient": lambda: gradient(lambda x: torch.stack(x.unbind()[::2]), table(LONG, 3)),
    "split's gradient": lambda: gradient(lambda x: x.split(2)[3], table(2 * LONG + 1, 3)),
}


@pytest.mark.parametrize("name", JOINS)
def test_a_long_join(name, device, strict):
    expected = JOINS[name]()
    with eb.backend(device):
        actual = JOINS[name]()
    eb.synchronize()
    assert device == "cpu" or eb.stats().bytes_to_host == 0
    assert_identical(actual, expected)
    if isinstance(expected, torch.Tensor):
        assert eb.device_of(actual).type == device
        assert long_strides(actual) == long_strides(expected)


def into_a_piece():
    whole = torch.zeros(2 * LONG, 3)
    return torch.cat([*alike(LONG - 1), whole[:2]], out=whole)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: torch.cat([*alike(), torch.ones(2, 4)]),
        lambda: torch.cat([*alike(), torch.ones(6)]),
        lambda: torch.cat(alike(), 2),
        lambda: torch.cat(alike(shape=())),
        lambda: torch.stack([*alike(), torch.ones(3, 3)]),
        lambda: torch.cat(alike(), out=torch.empty(0, dtype=torch.long)),
        into_a_piece,
    ],
)
def test_a_mistake_gets_torchs_error(mistake, device):
    with pytest.raises(Exception) as native:
        mistake()
    with eb.backend(device), pytest.raises(native.type) as ours:
        mistake()
    assert str(ours.value) == str(native.value)


def test_a_dtype_without_kernels_is_joined_in_one_go(gpu):
    whole = table(LONG, 3).to(torch.float8_e4m3fn)
    with eb.backend(gpu):
        pieces = [eb.to(row, gpu) for row in eb.to_torch(whole)]
        joined = torch.cat(pieces)
    assert eb.stats().fallback_ops == {"aten.cat.default": 1}
    assert_identical(joined.view(torch.uint8), whole.view(torch.uint8).flatten())


def test_views_of_one_tensor_are_one_launch(gpu):
    steps = eb.to(table(4, 1000, 3), gpu).unbind(1)
    assert_identical(torch.stack(steps), table(4, 1000, 3).transpose(0, 1))
    assert eb.stats().launches == 1


def test_a_thousand_pieces(device, strict):
    with eb.backend(device):
        assert torch.cat([torch.ones(4) for _ in range(1000)]).sum().item() == 4000


def test_a_hundred_thousand_pieces(strict):
    with eb.backend("cpu"):
        x = torch.ones(100_000, 2, requires_grad=True)
        torch.stack(x.unbind()).sum().backward()
        assert x.grad.sum().item() == 200_000


@pytest.fixture
def decisions(monkeypatch):
    """A list with the number of operands of each binding and each plan that is made."""
    made, template, sized = [], builder.Template, sizing.sized_plan

    def bound(*arguments):
        made.append(len((found := template(*arguments)).layouts))
        return found

    def planned(device, ops, *rest):
        made.append(sum(len(op.slots) for op in ops))
        return sized(device, ops, *rest)

    monkeypatch.setattr(builder, "Template", bound)
    monkeypatch.setattr(sizing, "sized_plan", planned)
    return made


@pytest.mark.parametrize(
    ("join", "make"), [(torch.stack, alike), (torch.cat, ragged), (pad_sequence, ragged)]
)
def test_a_growing_list_stops_needing_decisions(join, make, device, decisions):
    with eb.backend(device):
        pieces = make(170)
        eb.synchronize()
        for count in range(144, len(pieces)):
            if count == 160:
                decisions.clear()
                eb.reset_stats()
            eb.to_torch(join(pieces[:count]))
    assert sum(decisions) < 20 and eb.stats().compiles == 0


@pytest.mark.parametrize("fast_path", [0, 1])
def test_a_growing_list_keeps_no_memory(fast_path):
    code = """
        def resident():
            return int(open("/proc/self/statm").read().split()[1]) * 4096

        eb.set_backend("cpu")
        losses = []
        for step in range(300):
            losses.append(torch.ones(3) * step)
            assert torch.stack(losses).mean().item() == step / 2
            if step == 50:
                before = resident()
        assert resident() - before < 20 << 20, resident() - before
    """
    run_python(code=code, EAGERBACKEND_FAST_PATH=fast_path)


def test_ragged_lists_share_their_decisions(device, decisions):
    def join(seed):
        rows = torch.arange(400.0)
        return torch.cat([rows[: 2 + (seed + i) ** 3 % 97] for i in range(30 + seed)])

    expected = [join(seed) for seed in range(12)]
    with eb.backend(device):
        for seed in range(12):
            assert_identical(join(seed), expected[seed])
    assert max(decisions, default=0) < 30


@pytest.mark.parametrize("views", [False, True])
def test_sums_of_a_growing_list_share_their_kernels(views, strict):
    with eb.backend("cpu"):
        terms = table(146, 3).unbind() if views else alike(146, (3,))
        eb.synchronize()
        for count in range(66, len(terms)):
            if count == 82:
                eb.reset_stats()
            first = sum(range(count)) * (3 if views else 1)
            assert sum(terms[:count])[0].item() == first
    assert eb.stats().compiles == 0 and eb.stats().launches <= (146 - 82) * 12


def test_on_a_torch_device():
    code = """
        eb.register_torch_devices(["cpu"])
        pieces = [torch.full((1 + i % 3,), float(i), device="iree:0") for i in range(1000)]
        for piece in pieces:
            piece.requires_grad_()
        joined = torch.cat(pieces)
        joined.sum().backward()
        assert joined.device == pieces[-1].grad.device == torch.device("iree:0")
        assert joined.tolist() == [i for i in range(1000) for _ in range(1 + i % 3)]
    """
    run_python(code=code)


def test_the_norm_of_many_gradients(device, strict):
    def clipped():
        parameters = ragged()
        for parameter in parameters:
            parameter.grad = parameter * 2
        return clip_grad_norm_(parameters, 1.0, foreach=True), [p.grad for p in parameters]

    expected = clipped()
    with eb.backend(device):
        assert_same(clipped(), expected)


def test_a_sum_of_many_sizes():
    guards = Guards()
    total = sum(guards.free(2) for _ in range(5000))
    assert guards.formula([total]).evaluate([3] * 5000) == [15000]
    assert substitution([4] * 5000)(total) == 20000


def test_a_filter_of_many_taps_is_one_kernel(strict):
    def blurred(x):
        return sum(x[i : i + 20, j : j + 20] * (i + j) for i in range(5) for j in range(5))

    x = torch.arange(24.0 * 24).view(24, 24)
    assert torch.equal(eb.to_torch(blurred(eb.Tensor(x))), blurred(x))
    assert eb.stats().launches == 1
