"""Complex numbers, which kernels see as pairs of floats."""

import itertools
import math

import mpmath
import pytest
import torch

import eagerbackend as eb
from tests.support import assert_identical, assert_same, check_kernel

BOTH = pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
EDGES = [0.0, -0.0, 1.0, -2.5, 1e-30, 100.0, -100.0, 1e30, math.inf, -math.inf, math.nan]


@BOTH
def test_arithmetic_with_tensors_and_numbers(dtype, device):
    def program(z, w, x):
        products = z * w, z / w, x * z, z / x, x / z, z * (2 - 1j), 1j * x, z / 3, 2 / z
        sums = z + w, z.sub(w, alpha=2j), 1 - z, x + 2j, z + x, -z, z.conj_physical()
        return *products, *sums, z**2, z**-2, z**3, z == w, z != z, z.where(x > 0, x)

    z, w = torch.randn(2, 5, 37, dtype=dtype)
    check_kernel(program, z, w[1], torch.randn(5, 1), device=device, rtol=2e-6, atol=1e-6)


@BOTH
@pytest.mark.parametrize("name", ["angle", "exp", "log", "sqrt", "reciprocal", "isnan"])
def test_functions_at_the_edges_and_between(name, dtype, device):
    edges = torch.tensor([complex(*pair) for pair in itertools.product(EDGES, EDGES)], dtype=dtype)
    z = torch.cat([edges, torch.randn(500, dtype=dtype) * 5])
    if name == "exp":  # one part can be infinite and the other not, so they are compared apart
        check_kernel(lambda z: torch.view_as_real(z.exp()), z, device=device)
    else:
        check_kernel(getattr(torch, name), z, device=device)


@BOTH
def test_a_maximum_norm_finds_its_magnitude(dtype, device):
    def program(z):
        norms = torch.linalg.vector_norm(z.requires_grad_(), math.inf, 1)
        return torch.autograd.grad(norms.sum(), z)

    z = torch.randn(200, 3, dtype=dtype)
    assert_same(program(eb.Tensor(z, device)), program(z.clone()))
    edges = torch.tensor([complex(*pair) for pair in itertools.product(EDGES, EDGES)])
    check_kernel(torch.abs, edges.to(dtype), device=device)
    check_kernel(lambda z: (z.norm(), z.norm(1, 0), torch.linalg.norm(z, 3, 1)), z, device=device)


def test_magnitudes_in_double_precision_are_the_nearest():
    sizes = 10 ** torch.linspace(-305, 307, 3000, dtype=torch.float64)
    z = torch.randn(3000, dtype=torch.complex128) * sizes
    with mpmath.workprec(200):
        exact = [float(mpmath.hypot(x.real, x.imag)) for x in z.tolist()]
    assert check_kernel(torch.abs, z).tolist() == exact


def test_conversions_and_parts(device):
    def program(x, y):
        z = torch.complex(x, y)
        wide, turned = torch.polar(x, y).cdouble(), torch.view_as_complex(torch.stack([y, x], -1))
        made = torch.zeros_like(z), torch.ones_like(z), z.clone().fill_(1 - 2j), x.cfloat()
        return z.real * z.imag, wide, (turned * z).imag, z.bool(), z.masked_fill(x > 0, 3j), *made

    check_kernel(program, *torch.randn(2, 3, 40), device=device)


def test_updates_in_place_and_through_views(device):
    def program(z, w):
        z *= w
        z[1:3, 5:] /= w[2, 5:]
        z.t()[4].exp_()
        z.imag.mul_(2)
        torch.mul(z, z, out=w)
        w[0, 0] *= w[1, 1]
        return z, w, torch.view_as_real(z)[..., 0] + 1

    check_kernel(program, *torch.randn(2, 4, 33, dtype=torch.complex64), device=device)


def test_sums_and_rearrangements(device):
    z, rows = torch.randn(9, 50, dtype=torch.complex64), torch.randint(9, (20,))
    check_kernel(lambda z: (z.sum(), z.mean(0), (z * z).sum(1), z.tril()), z, device=device)
    if device != "cpu":
        moves = lambda z, i: (z[i], torch.cat([z, z], 1), z.roll(2, 1), z.flip(0))  # noqa: E731
        check_kernel(moves, z, rows, device=device, rtol=0, atol=0)


def test_a_chain_is_one_kernel_whatever_its_numbers(device):
    psi, phase = torch.randn(300, dtype=torch.complex64), torch.rand(300)
    for step in range(3):
        eb.reset_stats()
        turn = lambda psi, phase, dt=step + 0.5: psi * torch.exp(-1j * dt * phase * psi.abs())  # noqa: E731
        check_kernel(turn, psi, phase, device=device)
        assert eb.stats().launches == 1
    assert eb.stats().compiles == 0


def test_gradients(device):
    def slopes(z, x):
        loss = ((z.requires_grad_() * torch.exp(1j * x.requires_grad_())).log() / z).abs().sum()
        return torch.autograd.grad(loss, (z, x))

    operands = torch.randn(40, dtype=torch.complex128), torch.randn(40, dtype=torch.float64)
    assert_same(slopes(*(eb.Tensor(x, device) for x in operands)), slopes(*operands))
    natively = {name.split(".")[1] for name in eb.stats().fallback_ops}
    assert eb.stats().compiled_ops and natively.isdisjoint({"mul", "div", "exp", "log"})


def test_a_complex_value_for_a_real_tensor_is_torchs_to_refuse():
    x, value = eb.Tensor(torch.ones(2)), eb.Tensor(torch.tensor(2j))
    with pytest.raises(RuntimeError, match="cannot be converted"):
        x.masked_fill(x > 0, value)


def test_verify_and_a_cast_that_loses_a_part():
    z = torch.randn(20, dtype=torch.complex64)
    with eb.configure(verify=True):
        assert_same((eb.Tensor(z) / 3j).exp().sum(), (z / 3j).exp().sum())
    assert_identical(eb.Tensor(z).float(), z.real)


@BOTH
def test_gradients_and_lazy_conjugates(dtype, device):
    def program(z, w):
        loss = torch.view_as_real((z.requires_grad_() * w.conj()).exp()).square().sum()
        return *torch.autograd.grad(loss, z), w.conj().imag * 2, w.mH.contiguous().resolve_conj()

    check_kernel(program, *torch.randn(2, 5, 37, dtype=dtype) / 3, device=device)


def test_transforms_are_library_calls_in_the_graph(strict):
    def program(x):
        spectrum = torch.fft.rfft2(x * 2) * x[:, :, :1]
        return torch.fft.fft(torch.fft.irfft2(spectrum, x.shape[1:]) + 1j, dim=1) * 3

    for shape in (3, 8, 10), (4, 9, 17), (5, 33, 64):
        eb.reset_stats()
        ours = program(eb.Tensor(x := torch.randn(shape)))
        assert not eb.stats().flush_reasons
        assert_identical(ours, expected := program(x))
        assert ours.stride() == expected.stride()
        assert sum(eb.stats().library_calls.values()) == 3


def test_linear_algebra_is_a_library_call_that_raises_at_once(strict):
    x = torch.randn(4, 4) + 4 * torch.eye(4)
    assert_identical(torch.linalg.solve(eb.Tensor(x) * 2, x), torch.linalg.solve(x * 2, x))
    with pytest.raises(torch.linalg.LinAlgError):
        torch.linalg.cholesky(eb.Tensor(x) * 0)
    assert "aten._linalg_solve_ex.default" in eb.stats().library_calls
