"""``x[mask]`` and ``x[mask] = values`` as a GPU's kernels, once the mask's count has been read.

On a CPU, torch's own are faster unless the mask is dense.
"""

from collections.abc import Sequence
from typing import Any

import torch

from eagerbackend._core.torch_internals import storage_of
from eagerbackend._frontend.lowering import DTYPES
from eagerbackend._frontend.own_ops import own_op
from eagerbackend._frontend.tensor import device_of
from eagerbackend._ops.indexing import is_mask


@own_op("take_masked(Tensor x, Tensor mask, int[] size) -> Tensor")
def _take_masked(x: torch.Tensor, mask: torch.Tensor, size: Sequence[int]) -> torch.Tensor:
    return x[mask.nonzero_static(size=size[0], fill_value=0)[:, 0]]


@own_op("spread_masked(Tensor values, Tensor mask) -> Tensor")
def _spread_masked(values: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    return values[(mask.cumsum(0) - 1).clamp(0, len(values) - 1)]


def applies(x: torch.Tensor, indices: Sequence[Any], *put: Any) -> bool:
    is_one_number = bool(put) and not put[0].dim()  # which needs no count
    is_whole = is_mask(indices) and x.dim() > 0 and indices[0].shape == x.shape
    is_on_gpu = (device := device_of(x)) is not None and not device._is_host
    return is_on_gpu and is_whole and x.dtype in DTYPES and not is_one_number


def _count(mask: torch.Tensor) -> int:
    return int(mask.sum().item())


def take(x: torch.Tensor, indices: Sequence[torch.Tensor]) -> torch.Tensor:
    (mask,) = indices
    count = _count(mask)
    if not count:
        return x.new_empty(0)
    taken: torch.Tensor = _take_masked(x.reshape(-1), mask.reshape(-1), [count])
    return taken


def put(
    x: torch.Tensor, indices: Sequence[torch.Tensor], values: torch.Tensor, *flags: bool
) -> torch.Tensor | None:
    """None if it is left to torch, which raises for values that do not fit or that overlap."""
    (mask,) = indices
    is_apart = storage_of(x) not in (storage_of(values), storage_of(mask))
    is_plain = x.is_contiguous() and is_apart and not any(flags)
    if not (is_plain and values.dtype == x.dtype and values.shape == (_count(mask),)):
        return None
    if not len(values):
        return x
    spread = _spread_masked(values, mask.reshape(-1))
    return x.copy_(torch.where(mask, spread.view(x.shape), x))


BY_NAME: dict[str, Any] = {
    "aten.index.Tensor": take,
    "aten.index_put_.default": put,
    "aten._index_put_impl_.default": put,
}
