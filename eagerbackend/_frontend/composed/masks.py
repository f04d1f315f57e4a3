"""``x[mask]`` and ``x[mask] = values`` as kernels, once the mask's count has been read."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from eagerbackend._core.torch_internals import native, storage_of
from eagerbackend._frontend.binding.lowering import DTYPES
from eagerbackend._frontend.composed.decompositions import decomposition
from eagerbackend._frontend.composed.own_ops import own_op
from eagerbackend._frontend.tensor import device_of
from eagerbackend._ops.indexing import MASK_INDEX, is_mask
from eagerbackend._ops.rule import require
from eagerbackend._runtime import storage as storages

# Torch's CPU loops are slow only for true elements. There kernels take a mask that has so many, and
# one more for so many of its elements.
FEWEST_TRUE, SPARSEST = 1 << 15, 64
SAMPLE_SIDE = 64  # so many runs of so many elements tell most sparse masks without a count


@own_op("take_masked(Tensor x, Tensor mask, int[] size) -> Tensor")
def _take_masked(x: torch.Tensor, mask: torch.Tensor, size: Sequence[int]) -> torch.Tensor:
    return x[mask.nonzero_static(size=size[0], fill_value=0)[:, 0]]


@own_op("spread_masked(Tensor values, Tensor mask) -> Tensor")
def _spread_masked(values: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    return values[(mask.cumsum(0) - 1).clamp(0, len(values) - 1)]


def _applies(x: torch.Tensor, indices: Sequence[Any], *put: Any) -> bool:
    is_one_number = bool(put) and not put[0].dim()  # which needs no count
    is_whole = is_mask(indices) and x.dim() > 0 and indices[0].shape == x.shape
    if not is_whole or x.dtype not in DTYPES or is_one_number or not (device := device_of(x)):
        return False
    return device.target.is_gpu or x.numel() >= FEWEST_TRUE


def _is_on_gpu(x: torch.Tensor) -> bool:
    return (device := device_of(x)) is not None and device.target.is_gpu


def _count(x: torch.Tensor, mask: torch.Tensor) -> int | None:
    if _is_on_gpu(x):
        return int(mask.sum().item())
    plain, dense = storages.peek(mask), FEWEST_TRUE + x.numel() // SPARSEST
    with native():
        values = plain.numpy()
    if _estimate(values.ravel("K")) < dense:
        return None
    count = int(np.count_nonzero(values))  # many times faster than torch's
    return count if count >= dense else None


def _estimate(flat: np.ndarray) -> int:
    """The matcher takes the same sample, so that both leave the same calls to torch."""
    starts = (len(flat) - SAMPLE_SIDE) * np.arange(SAMPLE_SIDE) // (SAMPLE_SIDE - 1)
    seen = np.count_nonzero(flat[starts[:, None] + np.arange(SAMPLE_SIDE)])
    return int(seen) * len(flat) // SAMPLE_SIDE**2


@decomposition("index.Tensor", trial=None, applies=_applies, on_host=True)
def _take(x: torch.Tensor, indices: Sequence[torch.Tensor]) -> torch.Tensor:
    (mask,) = indices
    require((count := _count(x, mask)) is not None, MASK_INDEX)
    if not count:
        return x.new_empty(0)
    taken: torch.Tensor = _take_masked(x.reshape(-1), mask.reshape(-1), [count])
    return taken


@decomposition("index_put_ _index_put_impl_", trial=None, applies=_applies, on_host=True)
def _put(
    x: torch.Tensor, indices: Sequence[torch.Tensor], values: torch.Tensor, *flags: bool
) -> torch.Tensor:
    """Torch raises for values that do not fit or that overlap."""
    (mask,) = indices
    is_apart = storage_of(x) not in (storage_of(values), storage_of(mask))
    is_plain = x.is_contiguous() and is_apart and not any(flags)
    require(is_plain and values.dtype == x.dtype and values.shape == (_count(x, mask),), MASK_INDEX)
    if not len(values):
        return x
    spread = _spread_masked(values, mask.reshape(-1))
    return x.copy_(torch.where(mask, spread.view(x.shape), x))
