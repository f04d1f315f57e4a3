"""LSTMs, GRUs and plain RNNs on a CPU."""

import copy
import functools
import math

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import eagerbackend as eb
from eagerbackend._devices import targets
from tests.planning import CPU, kernels_of
from tests.support import assert_identical, assert_same, long_strides, run_python, watching_launches

pytestmark = pytest.mark.skipif(not targets.host().has_tiles, reason="torch computes them")

KINDS = {
    "lstm": nn.LSTM,
    "gru": nn.GRU,
    "tanh": nn.RNN,
    "relu": functools.partial(nn.RNN, nonlinearity="relu"),
}
each_kind = pytest.mark.parametrize("kind", KINDS)
gated = pytest.mark.parametrize("kind", ["lstm", "gru"])


def compare(program, layer, *operands, device="cpu", **tolerances):
    """Gives the schedules of the recurrences that ran."""
    torch.manual_seed(1)
    expected = program(copy.deepcopy(layer), *(x.clone() for x in operands))
    ours, schedules = [eb.to(x, device) for x in (copy.deepcopy(layer), *operands)], []

    def watch(kernel, words):
        if kernel.contraction and kernel.contraction.op == "recurrence":
            schedules.append(tuple(words[:2]))

    eb.reset_stats()
    torch.manual_seed(1)
    with watching_launches(watch):
        actual = program(*ours)
        assert_same(actual, expected, **tolerances)
    for result, own in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert long_strides(result) == long_strides(own)
    return schedules


def inferred(layer, x):
    with torch.inference_mode():
        return layer(x)


def trained(layer, x, *states):
    leaves = [t.requires_grad_() for t in (x, *states)]
    results = tree_leaves(layer(x, states if len(states) > 1 else next(iter(states), None)))
    loss = sum((y * y.detach().cos()).mean() for y in results)
    return results, torch.autograd.grad(loss, [*leaves, *layer.parameters()])


def first_states(layer, batch):
    shape = layer.num_layers * (1 + layer.bidirectional), batch, layer.hidden_size
    return [torch.randn(shape) for _ in range(1 + isinstance(layer, nn.LSTM))]


@each_kind
def test_a_direction_of_a_layer_is_one_kernel_each_way(kind):
    layer = KINDS[kind](7, 70, 2, batch_first=True, bidirectional=True)
    with eb.configure(strict=True):
        assert len(compare(trained, layer, torch.randn(5, 9, 7), *first_states(layer, 5))) == 8


@gated
@pytest.mark.parametrize(("batch", "units"), [(1, 1), (3, 16), (200, 5)])
def test_sizes(kind, batch, units):
    with eb.configure(strict=True):
        assert compare(trained, KINDS[kind](3, units), torch.randn(6, batch, 3))


class Packing(nn.Module):
    def __init__(self, layer, lengths):
        super().__init__()
        self.layer, self.lengths = layer, lengths

    def forward(self, x, states):
        y, ends = self.layer(pack_padded_sequence(x, self.lengths, enforce_sorted=False), states)
        return y.data, ends


@pytest.mark.parametrize(
    ("kind", "units", "lengths"),
    [("lstm", 20, [9, 1, 4, 4, 7] * 3), ("gru", 330, [2, 9, 5]), ("gru", 5, [4])],
)
def test_packed_sequences(kind, units, lengths):
    layer = KINDS[kind](3, units, bidirectional=True)
    operands = torch.randn(9, len(lengths), 3), *first_states(layer, len(lengths))
    assert len(compare(trained, Packing(layer, lengths), *operands)) == 4


@gated
@pytest.mark.parametrize("lengths", [[5, 2, 4], [5, 5, 5]])
def test_the_ops_agree_with_their_definitions(kind, lengths):
    layer = KINDS[kind](3, 5, bidirectional=True)
    model = Packing(layer, lengths) if min(lengths) < 5 else layer
    with eb.configure(verify=True):
        compare(trained, model, torch.randn(5, 3, 3), *first_states(layer, 3))


@gated
def test_nan_and_infinity_stay_in_their_samples(kind):
    x = torch.randn(6, 4, 3)
    x[2, 0, 0], x[3, 1, 1], x[1, 2] = math.nan, math.inf, 1e30
    with eb.configure(strict=True):
        assert compare(inferred, KINDS[kind](3, 20, bias=False, bidirectional=True), x)


@pytest.mark.parametrize("threads", [2, 5])
def test_threads_share_a_large_weight_and_change_no_bit(threads):
    layer, x, before = nn.LSTM(3, 330), torch.randn(12, 3, 3), torch.get_num_threads()

    def states(count):
        torch.set_num_threads(count)
        return eb.to_torch(inferred(eb.to(copy.deepcopy(layer), "cpu"), eb.to(x, "cpu"))[0])

    try:
        assert_identical(states(1), states(threads))
        assert all(slices > 1 for _, slices in compare(trained, layer, x))
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("is_packed", [False, True])
def test_float64_and_second_derivatives(is_packed):
    def curvature(layer, x):
        x.requires_grad_()
        y = layer(layer(pack_padded_sequence(x, [4, 2]) if is_packed else x)[0])[0]
        y = y.data if is_packed else y
        slopes = torch.autograd.grad(y.square().sum(), [x, *layer.parameters()], create_graph=True)
        return slopes, torch.autograd.grad(slopes[0].square().sum(), list(layer.parameters()))

    assert compare(curvature, nn.GRU(3, 3).double(), torch.randn(4, 2, 3).double())


def changed_in_place(layer, x):
    layer(x)[0].mul_(2).sum().backward()
    return [p.grad for p in layer.parameters()]


def checkpointed(layer, x):
    checkpoint(layer, x, use_reentrant=False)[0].sum().backward()
    return [p.grad for p in layer.parameters()]


def with_hooks(layer, x):
    layer.register_forward_pre_hook(lambda _, given: given[0] * 2)
    layer.weight_hh_l0.register_hook(lambda grad: grad * 3)
    layer(x)[1].sum().backward()
    return layer.weight_hh_l0.grad


def with_a_changed_weight(layer, x):
    before = inferred(layer, x), inferred(layer, x)
    layer.weight_hh_l0.data.mul_(2)
    return before, inferred(layer, x)


def with_tangents(layer, x):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(layer(forward_ad.make_dual(x, x * 2))[0]))


def with_batched_gradients(layer, x):
    y = layer(x.requires_grad_())[0]
    return torch.autograd.grad(y, x, torch.stack([y, y * 2]).detach(), is_grads_batched=True)


def transformed(layer, x):
    return torch.func.grad(lambda x: layer(x)[0].sum())(x)


def counted(layer, x):
    with FlopCounterMode(display=False) as counter:
        layer(x)
    return torch.tensor(counter.get_total_flops())


@pytest.mark.parametrize(
    "program",
    [
        changed_in_place, checkpointed, with_hooks, with_a_changed_weight, with_tangents,
        with_batched_gradients, transformed, counted,
    ],
)  # fmt: skip
def test_what_torch_does_around_a_layer(program):
    compare(program, nn.GRU(3, 5), torch.randn(4, 2, 3))


@gated
def test_dropout_draws_as_torch_does(kind):
    assert compare(trained, KINDS[kind](3, 5, 2, dropout=0.5), torch.randn(4, 2, 3))


@gated
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_autocast(kind, mode):
    def program(layer, x):
        with mode(), torch.autocast("cpu"):
            return layer(x), torch.einsum("tbi,tbj->ij", x, x)

    # Native torch's LSTM raises if oneDNN has no bfloat16 for the processor.
    with torch.backends.mkldnn.flags(torch.ops.mkldnn._is_mkldnn_bf16_supported(), allow_tf32=None):
        compare(program, KINDS[kind](3, 5), torch.randn(4, 2, 3), rtol=1.6e-2, atol=1e-2)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(("steps", "projected"), [(1, 0), (4, 2)])
def test_the_rest_goes_step_by_step(steps, projected):
    with eb.configure(strict=True):
        assert not compare(trained, nn.LSTM(3, 5, proj_size=projected), torch.randn(steps, 2, 3))


def test_torch_judges_operands_that_do_not_fit():
    weights = [eb.to(p, "cpu") for p in nn.GRU(3, 5).parameters()]
    x, hidden = eb.to(torch.randn(4, 2, 6), "cpu"), eb.to(torch.randn(1, 2, 5), "cpu")
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        torch.gru(x, hidden, weights, True, 1, 0.0, False, False, False)


def test_a_longer_sequence_has_the_same_kernels():
    def layer(x, hidden, *weights):
        return torch.gru(x, hidden, weights, False, 1, 0.0, False, False, False)

    rest = torch.randn(1, 4, 16), torch.randn(48, 3), torch.randn(48, 16) / 4
    short, long = (kernels_of(layer, torch.randn(n, 4, 3), *rest, target=CPU) for n in (30, 50))
    assert short == long


def test_the_kernels_for_avx2():
    """With those for pooling, since this processor may never ask for either."""
    run_python(code="""
        from eagerbackend._devices import targets
        from tests.ops import test_between_convolutions as between, test_recurrent_layers as own

        target = targets.named()["x86-64-v3"]
        targets.host = lambda: target
        for kind in "lstm", "gru":
            assert own.compare(own.trained, own.KINDS[kind](3, 45), torch.randn(5, 7, 3))
        for layout in torch.contiguous_format, torch.channels_last:
            between.test_a_layer_is_a_kernel("max", layout)
        between.check_kernel(between.LAYERS["max"], between.images(layout).bfloat16())
        assert eb.devices()[0].target is target
    """)  # fmt: skip
