"""The variance of too few elements. The trial of the call gives torch's warning."""

import math
from typing import Any

from torch import Tensor

from eagerbackend._frontend.composed.decompositions import decomposition


def _has_no_freedom(
    x: Tensor, dims: list[int] | None, *, correction: float | None = None, **_: Any
) -> bool:
    sizes = [x.shape[dim % x.dim()] for dim in dims] if dims and x.dim() else x.shape
    least = max(1 if correction is None else correction, 0)
    return x.is_floating_point() and math.prod(sizes) <= least


@decomposition("var_mean.correction std_mean.correction", applies=_has_no_freedom)
def _spread_and_mean(
    x: Tensor, dims: list[int] | None, *, keepdim: bool = False, **_: Any
) -> tuple[Tensor, Tensor]:
    """A sum of squares is divided by zero."""
    mean = x.mean(dims, keepdim)
    if not x.numel():
        return mean.clone(), mean
    return x.std(dims, correction=0, keepdim=keepdim) * math.inf, mean


@decomposition("var.correction std.correction", applies=_has_no_freedom)
def _spread(*args: Any, **kwargs: Any) -> Tensor:
    return _spread_and_mean(*args, **kwargs)[0]
