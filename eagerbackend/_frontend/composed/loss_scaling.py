"""The ops of `GradScaler`, which read nothing back."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from eagerbackend._frontend.composed.decompositions import decomposition


@decomposition("_amp_foreach_non_finite_check_and_unscale_", native_is_fast=True)
def _unscale(grads: Sequence[Tensor], found: Tensor, inverse: Tensor) -> None:
    peak = found.new_zeros(())
    for grad in (grad for grad in grads if grad.numel()):
        peak = peak.maximum(torch.linalg.vector_norm(grad, math.inf))
        if grad.itemsize < inverse.itemsize:  # a half type may not hold the factor
            grad.copy_(grad.float() * inverse.view(()))
        else:
            grad.mul_(inverse.view(()))
    found.masked_fill_(~(peak < math.inf), 1)


@decomposition("_amp_update_scale_", native_is_fast=True)
def _update_scale(
    scale: Tensor, successes: Tensor, found: Tensor, growth: float, backoff: float, interval: int
) -> Tensor:
    has_failed, count = found.view(()) != 0, successes.view(()) + 1
    is_due, grown = count == interval, scale * growth
    kept = torch.where(is_due & grown.isfinite(), grown, scale)
    successes.copy_(count.masked_fill(has_failed | is_due, 0))
    return scale.copy_(torch.where(has_failed, scale * backoff, kept))
