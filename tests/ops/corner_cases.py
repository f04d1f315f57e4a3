"""Programs whose numbers hang on one detail of torch's arithmetic. Use them as `field_cases`."""

import math

import torch
import torch.nn.functional as F


def _randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def case_layer_norm_of_flat_rows(put):
    rows = torch.tensor([[100.1], [254.9], [1234.567], [54321.1]]).repeat(1, 768)
    return F.layer_norm(put(rows), [768])


def case_falls_of_a_cumulative_distribution(put):
    totals = put((4 * _randn(4, 32000)).softmax(1)).cumsum(1)
    return (totals[:, 1:] < totals[:, :-1]).sum(1)


def case_many_factors_near_one(put):
    return put(_randn(100_000) * 1e-4 + 1).cumprod(0)


def case_product_that_overflowed(put):
    return put(torch.tensor([1e200, 1e200, 1e-200, 1e-200], dtype=torch.float64)).cumprod(0)


def case_bicubic_gradient_with_a_factor_that_keeps_the_size(put):
    x, grad = put(_randn(1, 2, 7, 9)).requires_grad_(), put(_randn(1, 2, 7, 9, seed=1))
    return torch.autograd.grad(F.interpolate(x, scale_factor=1.1, mode="bicubic"), x, grad)


def case_window_that_steps_over_the_only_row(put):
    return F.max_pool2d(put(_randn(1, 2, 1, 6)), 2, padding=1, dilation=2, return_indices=True)


def case_real_factor_and_a_nan_part(put):
    return torch.view_as_real(put(torch.full([32], complex(1, math.nan))) * 2.0)


def case_mean_with_an_infinite_part(put):
    z = torch.full([32], 1 + 1j)
    z[3] = complex(math.inf, 1)
    return torch.view_as_real(put(z).mean())


def case_infinite_alpha_and_no_terms(put):
    return put(_randn(4, 5)).addmm(put(_randn(4, 0)), put(_randn(0, 5)), alpha=math.inf)


def case_root_of_a_difference(put):
    z = put(torch.linspace(-4, 4, 64).cfloat())
    return (z * z - 5).sqrt()


def case_root_of_one_minus_a_cast(put):
    x = put(torch.linspace(-4, 4, 64))
    return (1 - (x * x).cfloat()).sqrt()


def case_root_of_a_negation(put):
    return (-put(torch.linspace(1, 4, 64).cfloat())).sqrt()
