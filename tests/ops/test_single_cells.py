"""`GRUCell` and `LSTMCell`, which are fused where they are small."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

import eagerbackend as eb
from tests.frontend.test_indexing import outcome
from tests.support import assert_same, long_strides

pytestmark = pytest.mark.parametrize("kind", [nn.GRUCell, nn.LSTMCell])


def compare(program, cell, x, device="cpu"):
    torch.manual_seed(0)
    expected = program(copy.deepcopy(cell), x.clone())
    ours = eb.to(copy.deepcopy(cell), device), eb.to(x, device)
    eb.reset_stats()
    actual = program(*ours)
    assert_same(actual, expected)
    assert [*map(long_strides, tree_leaves(actual))] == [*map(long_strides, tree_leaves(expected))]


def unrolled(cell, inputs):
    state = None
    for x in inputs:
        state = cell(x, state)
    return tree_leaves(state)


def trained(cell, inputs, used=slice(None)):
    states = unrolled(cell, inputs.requires_grad_())
    loss = sum(state.square().sum() for state in states[used])
    return states, torch.autograd.grad(loss, [inputs, *cell.parameters()])


def test_a_step_is_few_ops_each_way(kind, device, strict):
    compare(trained, kind(5, 19), torch.randn(6, 3, 5), device)
    assert 0 < eb.stats().compiled_ops < 6 * 22


def test_a_new_batch_size_needs_no_new_kernel(kind, strict):
    cell = kind(5, 19, bias=False, dtype=torch.float64)
    for batch in 20, 23:
        compare(
            lambda *both: trained(*both, slice(-1, None)), cell, torch.randn(2, batch, 5).double()
        )
    assert eb.stats().compiles == 0


def test_inference_with_extreme_inputs(kind, strict):
    inputs = torch.randn(2, 4, 5)
    inputs[0, :, 0] = torch.tensor([math.nan, math.inf, -1e30, 0.0])
    for mode in torch.no_grad, torch.inference_mode:
        compare(mode()(unrolled), kind(5, 19), inputs)


def test_a_state_can_be_reset_in_place(kind):
    def program(cell, inputs):
        state = cell(inputs[0])
        for part in tree_leaves(state):
            part[1] = 0
        loss = tree_leaves(cell(inputs[1], state))[0].sum()
        return torch.autograd.grad(loss, [*cell.parameters()])

    compare(program, kind(5, 19), torch.randn(2, 3, 5))


@pytest.mark.every_case
@pytest.mark.parametrize("way", ["twice", "batched", "forward", "autocast", "counted", "turned"])
def test_other_ways_of_running(kind, way):
    def program(cell, x):
        def run(x):
            return tree_leaves(cell(x))[0]

        if way == "twice":
            (slope,) = torch.autograd.grad(run(x.requires_grad_()).sum(), x, create_graph=True)
            return torch.autograd.grad(slope.square().sum(), [x, cell.weight_ih])
        if way == "batched":
            return torch.autograd.functional.jacobian(run, x, vectorize=True)
        if way == "forward":
            with forward_ad.dual_level():
                return forward_ad.unpack_dual(run(forward_ad.make_dual(x, x * 2))).tangent
        if way == "autocast":
            with torch.autocast("cpu"):
                return run(x * 0).isfinite(), torch.tensor(run(x).itemsize)
        if way == "counted":
            with FlopCounterMode(display=False) as counter:
                return run(x), torch.tensor(counter.get_total_flops())
        turned = x.t()[:4].contiguous().t()
        return cell(x, turned if kind is nn.GRUCell else (turned, turned))

    compare(program, kind(5, 4), torch.randn(3, 5))


def test_errors_are_torchs(kind):
    cell = kind(5, 4)
    ours = eb.to(copy.deepcopy(cell), "cpu")
    for x, state in [((3, 6), (3, 4)), ((3, 5), (1, 4)), ((3, 5), (3, 8))]:
        state = torch.ones(state) if kind is nn.GRUCell else (torch.ones(state),) * 2
        assert outcome(ours, torch.ones(x), state) == outcome(cell, torch.ones(x), state)
