"""`histc` and `bincount`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from eagerbackend._frontend.composed.decompositions import BAD_DATA, decomposition
from eagerbackend._frontend.composed.own_ops import own_op
from eagerbackend._ops.rule import require


@own_op("tally(Tensor places, Tensor? weights, int[] size) -> Tensor")
def _tally(places: Tensor, weights: Tensor | None, size: Sequence[int]) -> Tensor:
    """A negative place counts nowhere."""
    return (places.long() + 1).bincount(weights, size[0] + 1)[1:].clone()


def _extremes(x: Tensor) -> list[Any]:
    return torch.stack(x.aminmax()).tolist()


def _histogram(x: Tensor, bins: int, low: float, high: float) -> Tensor:
    """The arithmetic is in the dtype of `x`, as torch's is."""
    start, end = x.new_full((), low), x.new_full((), high)
    rounding = None if x.is_floating_point() else "trunc"
    places = ((x - start) * bins).div(
        high - low if rounding else end - start, rounding_mode=rounding
    )
    places = torch.where((x >= start) & (x <= end), places.int().clamp(0, bins - 1), -1)
    counts: Tensor = _tally(places.reshape(-1), None, [bins])
    return counts


def _range(x: Tensor, low: float, high: float) -> tuple[float, float]:
    low, high = _extremes(x) if low == high and x.numel() else (low, high)
    return (low - 1, high + 1) if low == high else (low, high)


def _is_counted(x: Tensor, *_: Any) -> bool:
    """Only an accelerator's `histc` takes integers."""
    return x.is_floating_point() or not (x.is_cpu or x.is_complex())


@decomposition("histc", trial=lambda x, bins, *ends: (x.float(), min(bins, 1), *ends))
def _histc(x: Tensor, bins: int, low: float, high: float) -> Tensor:
    require(_is_counted(x), "there is no rule for it")
    if x.is_floating_point():
        require(x.itemsize > 2, "it has many terms, or rounds each")
    values, ends = (x, (low, high)) if x.is_floating_point() else (x.long(), (int(low), int(high)))
    low, high = _range(values, *ends)
    require(math.isfinite(low) and math.isfinite(high), BAD_DATA)
    return _histogram(values, bins, low, high).to(x.dtype) if x.numel() else x.new_zeros(bins)


@decomposition("bincount", trial=lambda x, weights, least: (x, weights, min(least, 1)))
def _bincount(x: Tensor, weights: Tensor | None, least: int) -> Tensor:
    if not x.numel():
        return x.new_zeros(least, dtype=torch.int64)
    low, high = _extremes(x)
    require(low >= 0 and high < 2**31, BAD_DATA)
    if weights is not None and weights.dtype != torch.float32:
        weights = weights.double()
    counts: Tensor = _tally(x if x.itemsize >= 4 else x.int(), weights, [max(high + 1, least)])
    return counts
