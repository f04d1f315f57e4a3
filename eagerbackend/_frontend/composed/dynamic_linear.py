"""A linear layer that quantizes its input, as `torch.ao`'s does, but with a plain weight."""

import torch
from torch import Tensor

from eagerbackend._core.quantization import DYNAMIC_LEVELS, LEAST_DYNAMIC_SCALE, ROUNDS_BEFORE_ZERO
from eagerbackend._frontend.composed.own_ops import own_op


def _scale_and_zero(x: Tensor) -> tuple[Tensor, Tensor]:
    below, above = (-x).max().clamp(min=0), x.max().clamp(min=0)
    exact = (above.double() + below) / DYNAMIC_LEVELS
    if exact.float().reciprocal().isinf():
        exact = exact.new_tensor(0.1)
    if exact < (least := below.new_tensor(LEAST_DYNAMIC_SCALE)):
        below = below * (least / exact.float()) if above else least * DYNAMIC_LEVELS
        exact = least.double()
    return exact.float(), (below / exact).round().int()


@own_op(
    "dynamic_linear(Tensor x, Tensor weight, Tensor scales, Tensor sums, Tensor? zeros) -> Tensor"
)
def dynamic_linear(
    x: Tensor, weight: Tensor, scales: Tensor, sums: Tensor, zeros: Tensor | None
) -> Tensor:
    """`sums` are those of the weight's rows, less their zero points, which are `zeros`."""
    scale, zero = _scale_and_zero(x)
    exact = x.reshape(-1, x.shape[-1]).double() * scale.reciprocal()  # to round once
    nearest = exact.float().round() + zero if ROUNDS_BEFORE_ZERO else (exact + zero).float().round()
    levels = nearest.nan_to_num(0).clamp(min=0)
    levels, zero = (levels - 1).to(torch.int8), zero - 1  # rounding may give one level more
    total = torch.ops.aten._int_mm(levels, weight.t()) - zero * sums
    if zeros is not None:
        total -= zeros * levels.sum(1, keepdim=True, dtype=torch.int32)
    return (total.float() * (scale * scales)).view(*x.shape[:-1], len(weight))
