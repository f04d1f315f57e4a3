"""Fourier transforms on a GPU are as near to the float64 answer as torch's own."""

import math

import pytest
import torch
from torch import fft
from torch.utils._pytree import tree_leaves

import eagerbackend as eb
from tests.planning import kernels_of, on_each_gpu
from tests.support import assert_same, check_kernel, long_strides, plain


def check_accuracy(program, x, gpu):
    expected = tree_leaves(program(x.clone()))
    truth = tree_leaves(program(x.to(torch.promote_types(x.dtype, torch.float64), copy=True)))
    with eb.configure(strict=True):
        ours = tree_leaves(program(eb.Tensor(x, gpu)))
    for own, native, true in zip(ours, expected, truth, strict=True):
        assert (own.dtype, long_strides(own)) == (native.dtype, long_strides(native))
        assert (plain(own) - true).abs().max() <= 3 * (native - true).abs().max()


@pytest.mark.parametrize("length", [8, 400, 4096, 1009, 2 * 3 * 5 * 7 * 11, 1 << 18, 100_003])
def test_any_length(gpu, length):
    x = torch.randn(3, length, dtype=torch.complex64)
    check_accuracy(lambda x: (fft.fft(x), fft.ifft(x, norm="ortho")), x, gpu)
    assert eb.stats().launches <= 2 * (8 + math.log2(length) * 1.2)


@pytest.mark.parametrize("shape", [(2, 1, 1), (2, 48, 35), (1, 31, 22)])
@pytest.mark.long
def test_real_transforms_with_gradients_in_float64(gpu, shape):
    def program(x):
        spectrum = fft.rfft2(x.requires_grad_().transpose(1, 2), norm="forward")
        y = fft.irfft2(spectrum * spectrum, x.shape[1:])
        return spectrum, y, fft.fftn(x), torch.autograd.grad(y.square().sum(), x)

    x = torch.randn(shape, dtype=torch.float64)
    check_kernel(program, x, device=gpu, rtol=1e-12, atol=1e-12)


def spectrogram(x):
    with eb.backend(eb.device_of(x)):
        window = torch.hann_window(400, dtype=x.dtype)
    frames = torch.stft(x.requires_grad_(), 400, 160, window=window, return_complex=True)
    power, again = frames.abs() ** 2, torch.istft(frames, 400, 160, window=window)
    return power, again, torch.autograd.grad(power.sum() + again.square().sum(), x)


def test_a_spectrogram(gpu):
    check_accuracy(spectrogram, torch.randn(2, 16_000), gpu)


@pytest.mark.parametrize(("size", "step"), [(3, 5), (7, 2), (40, 1)])
def test_the_gradient_of_windows(gpu, size, step):
    def program(x):
        return torch.autograd.grad(x.requires_grad_().unfold(1, size, step).square().sum(), x)

    check_kernel(program, torch.randn(3, 42, 5), device=gpu)


def test_the_terms_that_are_real_have_torchs_angle(gpu):
    x = torch.randn(64, 22)
    assert_same(fft.rfft(eb.Tensor(x, gpu))[:, [0, 11]].angle(), fft.rfft(x)[:, [0, 11]].angle())
    assert eb.stats().compiled_ops and not eb.stats().fallback_ops


@pytest.mark.quick
@on_each_gpu
def test_all_lengths_share_a_few_kernels(target):
    def kernels(lengths):
        found = (kernels_of(fft.rfft, torch.randn(3, n), target=target) for n in lengths)
        return {kernel for some in found for kernel in some}

    assert kernels([1013, 3001, 640, 1280]) <= kernels([1009, 2003, 4001, 320, 80, 40])
