"""Attention with dropout on a GPU, as two ops that store neither scores nor a mask of their size.

Torch's CPU code has no such kernel. `_core/dropout.py` says what the `draws` are.
"""

import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from eagerbackend._core import dropout, random_order, torch_internals
from eagerbackend._core.kernel import GPU_MOST_CHANNELS
from eagerbackend._core.stats import count_fallback
from eagerbackend._frontend import random_keys, tensor
from eagerbackend._frontend.composed.own_ops import own_op, with_gradient
from eagerbackend._frontend.composed.widening import widened
from eagerbackend._frontend.dispatch import Mode

ATTENTION = torch.ops.aten.scaled_dot_product_attention.default
choose_attention = torch_internals.cpu_kernel(torch.ops.aten._fused_sdp_choice.default)
plain_attention: Any = torch_internals.composite_kernel(ATTENTION, implicit=True)

_OPERANDS = "Tensor query, Tensor key, Tensor value"
_SETTINGS = (
    "Tensor? mask, bool is_causal, float scale, Tensor draws, Scalar threshold, float factor"
)


def _by_query_heads(x: Tensor, query: Tensor) -> Tensor:
    return widened(x).repeat_interleave(query.shape[1] // x.shape[1], 1)


def _scores_and_factors(query: Tensor, key: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
    mask, is_causal, scale, draws, threshold, factor = settings
    scores = widened(query) @ _by_query_heads(key, query).mT * scale
    if is_causal:
        mask = scores.new_full(scores.shape[2:], -math.inf).triu(1)
    numbers = draws.new_ones(key.shape[2]).cumsum(0, dtype=torch.int32) - 1
    if draws.dim() == 3:
        is_kept = dropout.level(draws.unsqueeze(3), numbers) < threshold
    else:
        is_kept = (draws[..., numbers >> 5] >> (numbers & 31) & 1) != 0
    return scores if mask is None else scores + mask, is_kept.to(scores.dtype) * factor


@own_op(f"dropout_attention({_OPERANDS}, {_SETTINGS}) -> (Tensor, Tensor)")
def _forward(query: Tensor, key: Tensor, value: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
    """With the logsumexp of each query's scores."""
    scores, factors = _scores_and_factors(query, key, *settings)
    mixed = torch.ops.aten._safe_softmax(scores, 3) * factors @ _by_query_heads(value, query)
    logsumexp = scores.logsumexp(3)
    return mixed.to(query.dtype), logsumexp.masked_fill(logsumexp == -math.inf, 0)


def _gradients(grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Any:
    """It leaves the forward pass's two results aside, so that autograd can follow it."""
    settings, grad = rest[2:], widened(grad)
    scores, factors = _scores_and_factors(query, key, *settings)
    weights = torch.ops.aten._safe_softmax(scores, 3)
    pulls = grad @ _by_query_heads(value, query).mT * factors
    slopes = weights * (pulls - (weights * pulls).sum(3, keepdim=True)) * settings[2]
    shared = slopes.mT @ widened(query), (weights * factors).mT @ grad
    joined = (x.unflatten(1, (key.shape[1], -1)).sum(2) for x in shared)
    return tuple(x.to(query.dtype) for x in (slopes @ _by_query_heads(key, query), *joined))


_backward = own_op(
    f"dropout_attention_backward(Tensor grad, {_OPERANDS}, Tensor output, Tensor logsumexp,"
    f" {_SETTINGS}) -> (Tensor, Tensor, Tensor)"
)(_gradients)


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    query, key, value, mask, is_causal, scale, draws, *numbers = inputs
    ctx.save_for_backward(query, key, value, *output, mask, draws)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.settings = (is_causal, scale), numbers


def _pull(ctx: Any, grad: Tensor | None, _: None) -> tuple[Any, ...]:
    if grad is None:
        return (None,) * 9
    (*operands, draws), (before, after) = ctx.saved_tensors, ctx.settings
    is_followed = torch.is_grad_enabled() or torch_internals.is_transformed([grad])
    backward = _gradients if is_followed else _backward
    to_query, to_key, to_value = backward(grad, *operands, *before, draws, *after)
    if to_key.is_cpu and to_key.shape[1] == to_query.shape[1]:  # the strides that torch has there
        to_key = to_key.mT.contiguous().mT
    return to_query, to_key, to_value, *[None] * 6


with_gradient(_forward, _pull, _save)


def _draws(query: Tensor, keys: int, p: float) -> Tensor:
    """Unless kernels draw, they are the very bits that torch's own dropout would get."""
    rows = query.shape[:3]
    if random_keys.kernels_draw(is_named=tensor.is_named(query)):
        return query.new_zeros(rows, dtype=torch.int32).random_(-(2**31), 2**31)
    random_order.wait_for_turn()
    count_fallback("aten.bernoulli_.float", random_keys.TORCH_DRAWS)
    words = np.zeros((*rows, -(-keys // 32)), np.int32)
    with torch_internals.native():
        is_kept = torch.empty(*rows, keys, dtype=torch.bool, device="cpu").bernoulli_(1 - p)
        packed = np.packbits(is_kept.numpy(), axis=3, bitorder="little")
        words.view(np.uint8)[..., : packed.shape[3]] = packed
        drawn = torch.from_numpy(words)
    return query.new_zeros(words.shape, dtype=torch.int32).copy_(drawn)


def _has_kernels(parts: tuple[Tensor, ...], mask: Any, is_causal: bool, **options: Any) -> bool:
    query = parts[0]
    device = tensor.device_of(query)
    return bool(
        device is not None
        and device.target.is_gpu
        and all(type(t) is tensor.Tensor and t.dim() == 4 and t.numel() for t in parts)
        and all(t.dtype == query.dtype != torch.float64 for t in parts)
        and query.shape[3] <= GPU_MOST_CHANNELS
        and (mask is None or (mask.dtype in (torch.bool, query.dtype) and not is_causal))
        and not torch_internals.is_transformed(parts)
        and all(type(mode) is Mode for mode in torch_internals.mode_stack())  # none traces it
        and choose_attention(*parts, mask, 0.0, is_causal, **options)
        == SDPBackend.FLASH_ATTENTION.value
    )


def additive(mask: Any, dtype: torch.dtype) -> Any:
    if mask is None or mask.dtype is not torch.bool:
        return mask
    return torch.where(mask, 0.0, torch.scalar_tensor(-math.inf, dtype=dtype, device=mask.device))


def attend(
    otherwise: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any = None, p: float = 0.0,
    is_causal: bool = False, **options: Any,
) -> Any:  # fmt: skip
    """Torch's attention. The calls that these ops are not for go to `otherwise`."""
    parts = query, key, value
    if not (0 < p < 1 and _has_kernels(parts, mask, is_causal, **options)):
        return otherwise(*parts, mask, p, is_causal, **options)
    scale = query.shape[3] ** -0.5 if options.get("scale") is None else options["scale"]
    kept = _draws(query, key.shape[2], p), round((1 - p) * dropout.LEVELS), 1 / (1 - p)
    return _forward(*parts, additive(mask, query.dtype), is_causal, scale, *kept)[0]


def override() -> torch.library.Library:
    """For tensors that torch sees on the CPU. It lasts as long as the returned object."""
    library = torch.library.Library("aten", "IMPL")
    library.impl(ATTENTION, functools.partial(attend, plain_attention), "AutogradCPU")
    return library
