"""Programs at the edges of range, precision and size, where a kernel can go wrong in silence.

Use them as those of `field_cases`.
"""

import math

import torch
import torch.nn.functional as F

INF = math.inf
NAN = math.nan


def _randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def case_loop_limit_huge_remainders_in_short_rows(put):
    """A remainder is a loop, and fused into a sum it passes lavapipe's limit on loops."""
    x = torch.rand(8, 256, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    rest = put(x * 1e300) % 7.3
    return [rest.sum(1), rest]


def case_lowp_mean_loss_gradient_of_many_elements(put):
    """One over the count is no normal half, though the scaled gradient is."""
    results = []
    for count in (3_000_000, 34_000_000):
        for loss in (F.binary_cross_entropy, F.mse_loss):
            x = put(torch.full((count,), 0.25, dtype=torch.float16)).requires_grad_()
            scale = put(torch.tensor(1024.0, dtype=torch.float16))
            (grad,) = torch.autograd.grad(loss(x, torch.ones_like(x)), x, scale)
            results.append(grad[:2].float() * count)
    return results


def case_lowp_one_element_operand_keeps_its_value(put):
    """A count of shape (1,) is not rounded to the half type that it scales."""
    x, count = put(torch.full((20000,), 700.0, dtype=torch.float16)), put(torch.tensor([70000]))
    coarse = put(torch.full((20000,), 513.0, dtype=torch.bfloat16))
    return [x / count, x / 70000 * count, coarse // put(torch.tensor([257]))]


def case_norm_spread_of_huge_and_tiny_values(put):
    """A deviation that float32 can hold comes out although its square does not fit."""
    x = put(_randn(4, 5000))
    return [(x * 1e20).std(1) / 1e20, (x * 1e-25).std(1) * 1e25, (x * 1e18).var(1) / 1e36]


def case_attention_unused_cache_holds_nan(put):
    """A causal prefill against a long cache whose unused end was never written."""
    q, k, v = _randn(1, 2, 20, 16), _randn(1, 2, 1024, 16, seed=1), _randn(1, 2, 1024, 16, seed=2)
    k[:, :, 600:] = v[:, :, 600:] = NAN
    return [F.scaled_dot_product_attention(put(q), put(k), put(v), is_causal=True)]


def case_conv_transposed_with_an_infinite_weight(put):
    """Only the outputs that an infinite weight reaches stop being finite."""
    weight = _randn(2, 2, 3, 3, seed=1)
    weight[0, 0, 0, 0] = INF
    return [F.conv_transpose2d(put(_randn(1, 2, 9, 9)), put(weight), stride=2)]


def case_pool_adaptive_sizes_multiply_past_32_bits(put):
    """Resampling a signal, where input length times output length is over 2**31."""
    return [F.adaptive_avg_pool1d(put(torch.arange(50000.0).view(1, 1, -1)), 44100)]
