"""Reading and writing through boolean masks, as kernels, once a mask's count has been read."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from eagerbackend._core.torch_internals import native
from eagerbackend._frontend.binding.builder import NATIVE_IS_FAST
from eagerbackend._frontend.binding.lowering import DTYPES
from eagerbackend._frontend.composed import places
from eagerbackend._frontend.composed.decompositions import (
    BAD_DATA,
    MISFIT,
    as_in_torch,
    decomposition,
    require_apart,
)
from eagerbackend._frontend.composed.own_ops import own_op
from eagerbackend._frontend.tensor import device_of, is_any_on_gpu
from eagerbackend._ops.rule import require
from eagerbackend._runtime import storage as storages

# Torch's CPU loops are slow only for true elements. There kernels take a mask that has so many, and
# one more for so many of its elements.
FEWEST_TRUE, SPARSEST = 1 << 15, 64
SAMPLE_SIDE = 64  # so many runs of so many elements tell most sparse masks without a count


@own_op("take_masked(Tensor x, Tensor mask, int[] size) -> Tensor")
def _take_masked(x: Tensor, mask: Tensor, size: Sequence[int]) -> Tensor:
    return x[mask.nonzero_static(size=size[0], fill_value=0)[:, 0]]


@own_op("spread_masked(Tensor values, Tensor mask) -> Tensor")
def _spread_masked(values: Tensor, mask: Tensor) -> Tensor:
    return values[(mask.cumsum(0) - 1).clamp(0, len(values) - 1)]


def _is_mask(index: Any) -> bool:
    return index is not None and index.dtype is torch.bool


def _is_masked_on_gpu(x: Tensor, indices: Sequence[Any], *put: Any) -> bool:
    """``x[mask] = number`` has a rule."""
    is_number = put and not put[0].dim() and put[0].dtype == x.dtype and x.dtype in DTYPES
    is_filled = is_number and len(indices) == 1 and not any(put[1:2])
    return any(map(_is_mask, indices)) and not is_filled and is_any_on_gpu(x, indices)


def _applies(x: Tensor, indices: Sequence[Any], *put: Any) -> bool:
    if not any(map(_is_mask, indices)) or is_any_on_gpu(x, indices):
        return _is_masked_on_gpu(x, indices, *put)
    is_whole = len(indices) == 1 and indices[0].shape == x.shape and x.numel() >= FEWEST_TRUE
    if put and not (put[0].numel() > 1 and x.is_contiguous() and not any(put[1:])):
        return False
    return is_whole and x.dtype in DTYPES and device_of(x) is not None


def _count(x: Tensor, mask: Tensor) -> int:
    if is_any_on_gpu(x, mask):
        return places.count_of(mask)
    plain, dense = storages.peek(mask), FEWEST_TRUE + x.numel() // SPARSEST
    with native():
        values = plain.numpy()
    require(_estimate(values.ravel("K")) >= dense, NATIVE_IS_FAST)
    count = int(np.count_nonzero(values))  # many times faster than torch's
    require(count >= dense, NATIVE_IS_FAST)
    return count


def _estimate(flat: np.ndarray) -> int:
    """The matcher takes the same sample, so that both leave the same calls to torch."""
    starts = (len(flat) - SAMPLE_SIDE) * np.arange(SAMPLE_SIDE) // (SAMPLE_SIDE - 1)
    seen = np.count_nonzero(flat[starts[:, None] + np.arange(SAMPLE_SIDE)])
    return int(seen) * len(flat) // SAMPLE_SIDE**2


def _by_dimension(x: Tensor, indices: Sequence[Any]) -> dict[int, Tensor]:
    """Each index by the first dimension that it takes."""
    found, dim = dict[int, Tensor](), 0
    for index in indices:
        taken = index.dim() if _is_mask(index) else 1
        require(taken, "an operand is 0-d")
        fits = not _is_mask(index) or index.shape == x.shape[dim : dim + taken]
        require(fits and dim + taken <= x.dim(), MISFIT)
        found |= {} if index is None else {dim: index}
        dim += taken
    return found


def _without_masks(indices: Sequence[Any]) -> list[Any]:
    expanded = []
    for index in indices:
        if _is_mask(index):
            found = places.true_places(index, places.count_of(index))
            expanded += places.coordinates(found, index.shape)
        else:
            expanded.append(index)
    return expanded


def _selected(x: Tensor, mask: Tensor, count: int) -> Tensor:
    """For a mask of the shape of `x`."""
    if not count:
        return x.new_empty(0)
    if x.is_complex():
        return places.select_inside(x.reshape(-1), 0, places.true_places(mask, count))
    taken: Tensor = _take_masked(x.reshape(-1), mask.reshape(-1), [count])
    return taken


def _spread(values: Tensor, dim: int, mask: Tensor) -> Tensor:
    """Along `dim`, in turn at the true places of the flattened mask, and anyhow at the others."""
    if values.dim() == 1 and not values.is_complex():
        spread: Tensor = _spread_masked(values, mask.reshape(-1))
        return spread
    return places.select_inside(values, dim, mask.reshape(-1).cumsum(0) - 1)


@decomposition("index.Tensor", trial=None, applies=_applies, on_host=True)
def _take(x: Tensor, indices: Sequence[Any]) -> Tensor:
    (dim, mask), *others = _by_dimension(x, indices).items()
    if not others and mask.dim() == x.dim():
        return _selected(x, mask, _count(x, mask))
    expanded = _without_masks(indices)
    if not others and not len(expanded[dim]):
        return x.new_empty(*x.shape[:dim], 0, *x.shape[dim + mask.dim() :])
    taken: Tensor = torch.ops.aten.index(x, expanded)
    return taken


@decomposition("index_put_ _index_put_impl_", trial=None, applies=_applies, on_host=True)
def _put(x: Tensor, indices: Sequence[Any], values: Tensor, accumulate: bool, *_: bool) -> Tensor:
    """One mask needs no scatter, since each element can tell which value is its own."""
    (dim, mask), *others = _by_dimension(x, indices).items()
    require_apart(x, indices, values)
    require(values.dtype == x.dtype, MISFIT)
    if others:
        torch.ops.aten.index_put_(x, _without_masks(indices), values, accumulate)
        return x
    before, after = x.shape[:dim], x.shape[dim + mask.dim() :]
    rank = len(before) + 1 + len(after)
    require(values.dim() <= rank, "its values have extra dimensions")
    values = values[(None,) * (rank - values.dim())]
    count = 1 if values.shape[dim] == 1 else _count(x, mask)
    sizes = zip(values.shape, (*before, count, *after), strict=True)
    require(all(size in (1, wanted) for size, wanted in sizes), MISFIT)
    if not (count and x.numel()):
        return x
    if count == 1:
        new = values.unflatten(dim, [1] * mask.dim())
    else:
        new = _spread(values, dim, mask).unflatten(dim, mask.shape)
    return x.copy_(torch.where(mask[..., *[None] * len(after)], x + new if accumulate else new, x))


@decomposition("masked_select")
def _masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return _selected(x, mask, places.count_of(mask))


@decomposition("masked_scatter_")
def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    require_apart(x, mask, source)
    mask = mask.expand(x.shape)
    is_enough = source.numel() >= x.numel() or source.numel() >= places.count_of(mask)
    require(is_enough, BAD_DATA)
    if not (x.numel() and source.numel()):
        return x
    return x.copy_(torch.where(mask, _spread(source.reshape(-1), 0, mask).view(x.shape), x))


as_in_torch("index_put.default", applies=_is_masked_on_gpu)
as_in_torch("masked_scatter.default masked_scatter_backward")
