"""Medians, modes and membership, from a stable sort. Of equal elements the earlier comes first."""

import math
from typing import Any

import torch
from torch import Tensor

from eagerbackend._frontend.composed.decompositions import MISFIT, decomposition
from eagerbackend._frontend.composed.places import gather_inside
from eagerbackend._ops.reductions import FEW_TESTS
from eagerbackend._ops.rule import require

Pair = tuple[Tensor, Tensor]


def _sorted(x: Tensor, dim: int) -> Pair:
    require(x.numel(), "its input is empty")
    values, order = (x if x.dim() else x[None]).sort(stable=True, dim=dim)
    return values, order


def _at(x: Tensor, found: Pair, dim: int, rank: Tensor, keepdim: bool) -> Pair:
    values, order = (gather_inside(t, dim, rank) for t in found)
    return (values, order) if keepdim and x.dim() else (values.squeeze(dim), order.squeeze(dim))


def _median(x: Tensor, dim: int, keepdim: bool, *, skips_nan: bool) -> Pair:
    found = values, _ = _sorted(x, dim)
    numbers = (~values.isnan()).sum(dim, keepdim=True)  # NaN is sorted last
    rank = (numbers - 1) // 2
    rank = rank if skips_nan else rank.where(numbers == values.shape[dim], numbers)
    return _at(x, found, dim, rank, keepdim)


def _register_median(name: str, *, skips_nan: bool) -> None:
    @decomposition(f"{name}.default {name}.out")
    def of_all(x: Tensor) -> Tensor:
        return _median(x.reshape(-1), 0, False, skips_nan=skips_nan)[0]

    @decomposition(f"{name}.dim {name}.dim_values")
    def along(x: Tensor, dim: int, keepdim: bool) -> Pair:
        return _median(x, dim, keepdim, skips_nan=skips_nan)


_register_median("median", skips_nan=False)
_register_median("nanmedian", skips_nan=True)


@decomposition("kthvalue", trial=lambda x, k, *rest: (x, 1, *rest))
def _kthvalue(x: Tensor, k: int, dim: int, keepdim: bool) -> Pair:
    found = _, order = _sorted(x, dim)
    require(1 <= k <= order.shape[dim], MISFIT)
    return _at(x, found, dim, order.new_full([1] * order.dim(), k - 1), keepdim)


@decomposition("mode")
def _mode(x: Tensor, dim: int, keepdim: bool) -> Pair:
    """The last element of the first of the longest runs."""
    found = values, _ = _sorted(x, dim)
    along = [-1 if d == dim % values.dim() else 1 for d in range(values.dim())]
    places = torch.arange(values.shape[dim], device=x.device).view(along)
    starts = places.where(values != gather_inside(values, dim, places - 1), 0).cummax(dim).values
    return _at(x, found, dim, (places - starts).argmax(dim, keepdim=True), keepdim)


@decomposition("sort", applies=lambda x, *_, **__: not x.dim())
@decomposition("topk", applies=lambda x, k, *_: not x.dim() and k == 1)
def _one_number(x: Tensor, *_: Any, **__: Any) -> Pair:
    return x.clone(), torch.zeros_like(x, dtype=torch.int64)


def _is_beyond_the_rule(x: Any, tests: Any, **_: Any) -> bool:
    are_tensors = isinstance(x, Tensor) and isinstance(tests, Tensor)
    return not (are_tensors and 0 < tests.numel() <= FEW_TESTS)


@decomposition("isin", applies=_is_beyond_the_rule)
def _isin(x: Any, tests: Any, *, invert: bool = False, **_: Any) -> Tensor:
    if not isinstance(tests, Tensor):
        return (x != tests if invert else x == tests).contiguous()
    if not isinstance(x, Tensor):
        return (tests != x).all() if invert else (tests == x).any()
    if not (x.numel() and tests.numel()):
        return x.new_full(x.shape, invert, dtype=torch.bool)
    dtype = torch.result_type(x, tests)
    flat, tests = x.to(dtype).contiguous().view(-1), tests.to(dtype).reshape(-1).sort().values
    ordered = tests.where(~tests.isnan(), math.inf) if dtype.is_floating_point else tests
    nearest: Tensor = gather_inside(tests, 0, torch.searchsorted(ordered, flat))
    return (nearest != flat if invert else nearest == flat).view(x.shape)
