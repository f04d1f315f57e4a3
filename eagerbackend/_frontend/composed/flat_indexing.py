"""The rarer ways to index, in terms of the usual ones."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from eagerbackend._frontend.composed.decompositions import (
    MISFIT,
    as_in_torch,
    decomposition,
    require_apart,
)
from eagerbackend._ops.rule import require

as_in_torch("""put index_fill.int_Scalar index_fill.int_Tensor _unsafe_index _unsafe_index_put
    _unsafe_masked_index_put_accumulate""")


@decomposition("take")
def _take(x: Tensor, index: Tensor) -> Tensor:
    if not index.numel():
        return x.new_empty(index.shape)
    return x.reshape(-1)[index.contiguous().view(-1)].view(index.shape)


@decomposition("put_", trial=None)
def _put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    require_apart(x, index, source)
    fits = index.dtype is torch.int64 and source.dtype == x.dtype
    require(fits and index.numel() == source.numel(), MISFIT)
    if not index.numel():
        return x
    dense = x.contiguous()
    dense.view(-1).index_put_((index.reshape(-1),), source.reshape(-1), accumulate)
    return x.copy_(dense)


@decomposition("index_fill_.int_Scalar index_fill_.int_Tensor")
def _index_fill(x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    require_apart(x, index, value)
    if not (x.numel() and index.numel()):
        return x
    shape = [size if d == dim % x.dim() else 1 for d, size in enumerate(x.shape)]
    is_hit = x.new_zeros(shape, dtype=torch.bool)
    is_hit.view(-1).index_put_((index.reshape(-1),), is_hit.new_ones(()))
    return x.masked_fill_(is_hit, value)


@decomposition("roll", applies=lambda x, shifts, dims: not dims and x.dim() != 1 and x.numel() > 0)
def _roll_flattened(x: Tensor, shifts: Sequence[int], dims: Sequence[int]) -> Tensor:
    return x.reshape(-1).roll(shifts, 0).view(x.shape)
