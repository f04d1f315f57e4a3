"""`embedding_bag`, as a gather and a scatter. Its further results serve only its gradient."""

import math
from typing import Any

import torch
from torch import Tensor

from eagerbackend._core.torch_internals import native
from eagerbackend._frontend.composed.decompositions import BAD_DATA, decomposition
from eagerbackend._frontend.composed.places import gather_inside, select_inside
from eagerbackend._frontend.composed.widening import widened
from eagerbackend._ops.rule import require
from eagerbackend._runtime import storage as storages

_SUM, _MEAN, _MAX = range(3)


def _bags_of(index: Tensor, offsets: Tensor) -> Tensor:
    places = torch.arange(len(index), dtype=offsets.dtype, device=offsets.device)
    return torch.searchsorted(offsets.contiguous(), places, right=True) - 1


def _joined(terms: Tensor, bags: Tensor, count: int, kind: str, start: float) -> Tensor:
    # An index that was clamped just now needs no check.
    places = bags.clamp(0, count - 1).view(-1, *[1] * (terms.dim() - 1)).expand_as(terms)
    return terms.new_full((count, *terms.shape[1:]), start).scatter_reduce_(0, places, terms, kind)


def _first_maxima(rows: Tensor, counts: Tensor, bags: Tensor, count: int) -> Tensor:
    """Their places. Torch keeps a NaN only if that comes first in its bag."""
    places, nowhere = torch.arange(len(rows), device=rows.device).unsqueeze(1), len(rows)
    firsts = _joined(places.where(counts, nowhere), bags, count, "amin", nowhere)
    for_nan = torch.where(select_inside(firsts, 0, bags) == places, math.inf, -math.inf)
    keys = torch.where(rows.isnan(), for_nan, rows).where(counts, -math.inf)
    tops = _joined(keys, bags, count, "amax", -math.inf)
    wins = counts & (keys == select_inside(tops, 0, bags))
    return _joined(places.where(wins, nowhere), bags, count, "amin", nowhere)


def _are_offsets(offsets: Tensor, length: int, has_end: bool) -> bool:
    if offsets.nbytes <= storages.SMALL_BYTES:
        storages.settle(offsets)  # so that constant ones are waited for once
    with native():
        seen = storages.peek(offsets)
        is_whole = seen[-1] == length if has_end else seen[-1] <= length
        return bool(seen[0] == 0 and is_whole and (seen.diff() >= 0).all())


def _without_data(table: Tensor, index: Tensor, offsets: Tensor, *rest: Any) -> tuple[Any, ...]:
    """Offsets of zero would not reach the end of the indices."""
    return table, index, offsets, *rest[:4], False, min(rest[5], 0)


@decomposition("_embedding_bag _embedding_bag_forward_only", trial=_without_data)
def _embedding_bag(table: Tensor, index: Tensor, offsets: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    _, mode, _, weights, has_end, padding = rest
    require(index.dim() == offsets.dim() == 1 and table.dim() == 2, "its input is reshaped")
    count = len(offsets) - has_end
    require(count > 0 and table.numel(), "its input is empty")
    require(_are_offsets(offsets, len(index), has_end), BAD_DATA)
    rows, bags = widened(torch.embedding(table, index)), _bags_of(index, offsets)
    counts = (index != padding).unsqueeze(1)
    sizes = offsets.new_zeros(count, dtype=torch.promote_types(index.dtype, offsets.dtype))
    if mode != _SUM:
        sizes = _joined(counts[:, 0].to(sizes.dtype), bags, count, "sum", 0)
    winners = sizes.clone()
    if mode == _MAX and len(index):
        places, is_empty = _first_maxima(rows, counts, bags, count), (sizes == 0).unsqueeze(1)
        result = gather_inside(rows, 0, places).masked_fill(is_empty, 0)
        winners = (
            gather_inside(index.unsqueeze(1), 0, places).masked_fill(is_empty, 0).to(sizes.dtype)
        )
    else:
        rows = rows if weights is None else rows * weights.unsqueeze(1)
        result = _joined(rows.where(counts, 0), bags, count, "sum", 0).to(table.dtype)
        result = result / sizes.clamp(min=1).unsqueeze(1) if mode == _MEAN else result
        winners = sizes.new_zeros(result.shape) if mode == _MAX else winners
    return result.to(table.dtype), bags.to(sizes.dtype), sizes, winners


@decomposition("_embedding_bag_backward", trial=None, applies=lambda *args: not args[9])
def _backward(grad: Tensor, index: Tensor, offsets: Tensor, _: Any, *rest: Any) -> Tensor:
    sizes, winners, length, by_frequency, mode, _, weights, padding = rest
    require(not by_frequency, "it scales by frequency")
    require(grad.numel() and length, "its gradient is empty")
    if mode == _MAX:
        shares = grad.masked_fill((sizes[: len(grad)] == 0).unsqueeze(1), 0)
        places = winners.long().clamp(0, length - 1)
        return grad.new_zeros(length, grad.shape[1]).scatter_add_(0, places, shares)
    shares = widened(grad)
    if mode == _MEAN:
        shares = shares * (1 / sizes[: len(grad)].clamp(min=1).to(shares.dtype)).unsqueeze(1)
    shares = select_inside(shares, 0, _bags_of(index, offsets))
    shares = shares if weights is None else shares * weights.unsqueeze(1)
    dense = torch.ops.aten.embedding_dense_backward
    total: Tensor = dense(shares.to(grad.dtype), index, length, padding, False)
    return total


@decomposition("_embedding_bag_per_sample_weights_backward", trial=None)
def _weights_backward(grad: Tensor, table: Tensor, index: Tensor, *rest: Any) -> Tensor:
    offsets, _, mode, padding = rest
    require(mode == _SUM and grad.numel() and table.numel(), "its gradient is empty")
    shares = select_inside(widened(grad), 0, _bags_of(index, offsets))
    products = (shares * select_inside(table, 0, index.long())).sum(1)
    return products.masked_fill(index == padding, 0).to(grad.dtype)
