"""Finds places on the device, and moves elements by places that are known to be valid.

Only a count is ever read: torch's indexing ops would wait for a check of their indices too.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from eagerbackend._frontend.composed.decompositions import BAD_DATA, MISFIT, decomposition
from eagerbackend._frontend.composed.own_ops import own_op
from eagerbackend._ops.rule import require


@own_op("true_places(Tensor mask, int[] size) -> Tensor")
def _true_places(mask: Tensor, size: Sequence[int]) -> Tensor:
    return mask.nonzero_static(size=size[0])[:, 0].clone()


@own_op("gather_inside(Tensor x, int dim, Tensor index) -> Tensor")
def gather_inside(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """`take_along_dim`, for an index that is clamped to the dimension."""
    return x.take_along_dim(index.clamp(0, x.shape[dim] - 1), dim).contiguous()


@own_op("unpermute(Tensor x, Tensor order) -> Tensor")
def unpermute(x: Tensor, order: Tensor) -> Tensor:
    """The vector `y` for which ``y[order]`` is `x`."""
    return x.new_zeros(x.shape).scatter_(0, order, x)


def select_inside(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """`index_select`, likewise."""
    shape = [len(index) if d == dim else size for d, size in enumerate(x.shape)]
    if 0 in shape:
        return x.new_empty(shape)
    along = index.view([-1 if d == dim else 1 for d in range(x.dim())])
    selected: Tensor = gather_inside(x, dim, along)
    return selected


def count_of(mask: Tensor) -> int:
    return int(mask.sum().item()) if mask.numel() else 0


def true_places(mask: Tensor, count: int) -> Tensor:
    """The first `count` of them in the flattened mask, and then -1."""
    if not (count and mask.numel()):
        return mask.new_full([count], -1, dtype=torch.int64)
    places: Tensor = _true_places(mask.reshape(-1), [count])
    return places


def coordinates(places: Tensor, shape: Sequence[int]) -> list[Tensor]:
    """Of flat places. The remainders let the host see that they are in range."""
    found = []
    for size in reversed(shape):
        found.append(places.clamp(min=0) % max(size, 1))
        places = places // max(size, 1)
    return found[::-1]


@decomposition("nonzero")
def _nonzero(x: Tensor) -> Tensor:
    count = count_of(mask := x.bool())
    if not (count and x.dim()):
        return x.new_empty((count, x.dim()), dtype=torch.int64)
    return torch.stack(coordinates(true_places(mask, count), x.shape)).t()


@decomposition("nonzero_static", trial=None)
def _nonzero_static(x: Tensor, *, size: int, fill_value: int = -1) -> Tensor:
    require(size >= 0, MISFIT)
    if not (size and x.dim()):
        return x.new_empty((size, x.dim()), dtype=torch.int64)
    places = true_places(x.bool(), size)
    return torch.stack([c.where(places >= 0, fill_value) for c in coordinates(places, x.shape)], 1)


def _register_triangle(name: str, *, is_lower: bool) -> None:
    @decomposition(f"{name}_indices.default", trial=None)
    def indices(rows: int, columns: int, offset: int, **settings: Any) -> Tensor:
        dtype = settings.get("dtype") or torch.int64
        require(min(rows, columns) >= 0 and dtype in (torch.int32, torch.int64), MISFIT)
        left = np.clip(np.arange(rows) + offset + is_lower, 0, columns)  # of the edge, in each row
        lengths = left if is_lower else columns - left
        if not (count := int(lengths.sum())):
            return torch.empty((2, 0), dtype=dtype, device=settings.get("device"))
        places, row = (torch.arange(n, device=settings.get("device")) for n in (count, rows))
        edges = (row + (offset + is_lower)).clamp(0, columns)
        ends = (edges if is_lower else columns - edges).cumsum(0)
        row = torch.searchsorted(ends, places, right=True)
        stop = gather_inside(edges, 0, row) if is_lower else columns
        return torch.stack([row, places - gather_inside(ends, 0, row) + stop]).to(dtype)


_register_triangle("tril", is_lower=True)
_register_triangle("triu", is_lower=False)


@decomposition("repeat_interleave.Tensor", trial=None)
def _repeat_interleave(repeats: Tensor, *, output_size: int | None = None) -> Tensor:
    is_valid = repeats.dim() == 1 and repeats.dtype in (torch.int32, torch.int64)
    require(is_valid, MISFIT)
    if not len(repeats):
        return repeats.new_empty(0)
    ends = repeats.cumsum(0)
    total = int(ends[-1].where(repeats.min() >= 0, -1).item())
    require(total >= 0 and output_size in (None, total), BAD_DATA)
    if not total:
        return repeats.new_empty(0)
    sources = torch.searchsorted(ends, torch.arange(total, device=repeats.device), right=True)
    return sources.clamp(0, len(repeats) - 1).to(repeats.dtype)
