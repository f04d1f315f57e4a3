"""Products of complex matrices, as a simulator of quantum circuits makes them."""

import math

import pytest
import torch

import eagerbackend as eb
from eagerbackend._devices import targets
from tests.planning import CPU, GPUS, kernels_of
from tests.support import assert_identical, check_kernel

needs_avx2 = pytest.mark.skipif(not targets.host().has_tiles, reason="torch takes them")


DENSE_ON_HOST = "avx512f" in targets.host().features and not targets.host().is_intel


def whole(*shape, dtype=torch.complex64):
    """Their sums are exact in any order."""
    return torch.view_as_complex(torch.randint(-2, 3, (*shape, 2)).to(dtype.to_real()))


def exactly(program, *operands, device="cpu"):
    check_kernel(program, *operands, device=device, rtol=0, atol=0)


@needs_avx2
@pytest.mark.parametrize(("side", "dtype"), [(2, torch.complex128), (4, torch.complex64)])
def test_a_gate_on_any_qubits(side, dtype):
    def program(gate, state):
        return [gate @ state.view(-1, side, after) for after in (1, 2, 8, 40)]

    exactly(program, whole(side, side, dtype=dtype), whole(320 * 211, dtype=dtype))
    assert not eb.stats().library_calls


@needs_avx2
def test_spellings_of_a_gate(device):
    def program(gate, state):
        by_axes = torch.tensordot(gate, state, ([1], [1])).movedim(0, 1)
        return by_axes, torch.einsum("ab,ibj->iaj", gate.conj(), state), state.mT @ gate.mH

    exactly(program, whole(2, 2), whole(9, 2, 70), device=device)
    assert not eb.stats().library_calls


def test_dense_products_at_any_strides(device):
    if device == "cpu" and not DENSE_ON_HOST:
        pytest.skip("torch takes them")

    def program(a, b):
        wide, shared = a[0, :35] @ b[0].repeat(1, 4), torch.bmm(a, b[:1].expand(2, -1, -1))
        return a @ b, b[0].mH @ a[1].T, wide, shared, a[:, ::2, 1:] @ b[:, 1:]

    rows, depth, columns = (261, 135, 141) if device == "cpu" else (53, 37, 45)
    exactly(program, whole(2, rows, depth), whole(2, depth, columns), device=device)


def test_a_large_product_with_a_conjugate_is_no_fallback():
    exactly(lambda a, b: a @ b.mH, whole(130, 140), whole(150, 140))


@needs_avx2
def test_an_out_with_other_strides(device):
    x, gate, out = whole(2, 700), whole(2, 2), whole(700, 2)
    exactly(lambda x, g, out: torch.mm(g, x, out=out.T), x, gate, out, device=device)
    if device != "cpu" or DENSE_ON_HOST:
        a, b, out = whole(140, 130), whole(130, 150), whole(140, 300)
        exactly(lambda a, b, out: (torch.mm(a, b, out=out[:, ::2]), out), a, b, out, device=device)


def test_gradients(device):
    def slopes(gate, state):
        turned = gate.requires_grad_() @ state.requires_grad_()
        return torch.autograd.grad(torch.view_as_real(turned).square().sum(), (gate, state))

    gate, state = whole(2, 2), whole(2, 700)
    assert_identical(slopes(eb.Tensor(gate, device), eb.Tensor(state, device)), slopes(gate, state))


@needs_avx2
@pytest.mark.parametrize("depth", [8, 70])
def test_a_nan_reaches_both_parts_of_its_column(depth, device):
    if device == "cpu" and depth > 8 and not DENSE_ON_HOST:
        pytest.skip("torch takes them")
    a, b = whole(depth, depth), whole(depth, 600)
    b[1, 7] = complex(1, math.nan)
    exactly(lambda a, b: torch.view_as_real(a @ b), a, b, device=device)


@pytest.mark.quick
@pytest.mark.parametrize("target", ["x86-64-v4", *GPUS])
def test_a_dense_product_is_one_real_product(target):
    kernels = kernels_of(torch.mm, whole(128, 128), whole(128, 160), target=target)
    assert [kernel.contraction is not None for kernel in kernels] == [False, True]


@pytest.mark.quick
def test_a_circuit_needs_no_kernel_for_each_gate():
    def circuit(gate, state):
        for qubit in range(8):
            state = gate @ state.view(2**qubit, 2, -1)
        return state

    kernels = kernels_of(circuit, whole(2, 2), whole(2**14), target=CPU)
    assert len(kernels) <= 3 and all(kernel.channels for kernel in kernels)
