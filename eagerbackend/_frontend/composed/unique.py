"""`unique` and `unique_consecutive`: the runs of equal neighbours, after a sort or without one."""

import torch
from torch import Tensor

from eagerbackend._frontend.composed import places
from eagerbackend._frontend.composed.decompositions import decomposition
from eagerbackend._ops.rule import require

Triple = tuple[Tensor, Tensor, Tensor]


def _runs(x: Tensor, order: Tensor | None, wants_inverse: bool, wants_counts: bool) -> Triple:
    """Of slices along the first dimension, which were taken in this `order` from the operand."""
    inverse, counts = (x.new_empty(0, dtype=torch.int64) for _ in range(2))
    if not len(x):
        return x.new_empty(x.shape), inverse, counts
    positions = torch.arange(len(x), device=x.device)
    differs = (x != places.select_inside(x, 0, positions - 1)).reshape(len(x), -1).any(1)
    is_first = differs | (positions == 0)
    starts = places.true_places(is_first, (count := places.count_of(is_first)) + 1)
    if wants_inverse:
        inverse = is_first.cumsum(0) - 1
        inverse = inverse if order is None else places.unpermute(inverse, order)
    if wants_counts:
        counts = starts[1:].where(starts[1:] >= 0, len(x)) - starts[:count]
    return places.select_inside(x, 0, starts[:count]), inverse, counts


def _of_elements(x: Tensor, sorts: bool, wants_inverse: bool, wants_counts: bool) -> Triple:
    flat, order = x.reshape(-1).sort(stable=True) if sorts and x.numel() else (x.reshape(-1), None)
    values, inverse, counts = _runs(flat, order, wants_inverse, wants_counts)
    return values, inverse.view(x.shape) if wants_inverse else inverse, counts


def _lexical_order(rows: Tensor) -> Tensor:
    """Each round ranks the columns, and joins the ranks of two neighbours into one number."""
    keys = rows.t().contiguous()
    if keys.is_floating_point():
        require(not keys.isnan().any().item(), "its slices have no order")
    keys = keys.int() if keys.dtype is torch.bool else keys
    while len(keys) > 1:
        ranks = torch.searchsorted(keys.sort().values, keys)
        keys = ranks[::2] * len(rows)
        keys[: len(ranks) // 2] += ranks[1::2]
    return keys[0].argsort(stable=True)


def _of_slices(x: Tensor, dim: int, sorts: bool) -> Triple:
    slices = x.movedim(dim, 0)
    order = _lexical_order(slices.reshape(len(slices), -1)) if sorts and x.numel() else None
    slices = slices if order is None else places.select_inside(slices, 0, order)
    values, inverse, counts = _runs(slices, order, True, True)
    return values.movedim(0, dim), inverse, counts


@decomposition("_unique2")
def _unique(x: Tensor, is_sorted: bool, wants_inverse: bool, wants_counts: bool) -> Triple:
    return _of_elements(x, True, wants_inverse, wants_counts)


@decomposition("unique_consecutive")
def _consecutive(x: Tensor, wants_inverse: bool, wants_counts: bool, dim: int | None) -> Triple:
    if dim is None or (dim == 0 and x.dim() == 1):
        return _of_elements(x, False, wants_inverse, wants_counts)
    return _of_slices(x, dim, False)


decomposition("_unique")(lambda x, is_sorted, inverse: _unique(x, is_sorted, inverse, False)[:2])
decomposition("unique_dim")(lambda x, dim, *_: _of_slices(x, dim, True))
decomposition("unique_dim_consecutive")(lambda x, dim, *_: _of_slices(x, dim, False))
