"""`_grouped_mm`, which the experts of a mixture use. The ends of its groups stay on the GPU."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from eagerbackend._frontend.composed.decompositions import MISFIT, decomposition
from eagerbackend._frontend.composed.own_ops import own_op
from eagerbackend._ops.rule import require

_ALIGNMENT = 16  # bytes, of a matrix's rows or columns
# For a larger result, the partial products of tiles cost more than to wait for the ends.
_MOST_TILED_BYTES = 1 << 27


def _groups(ends: Tensor) -> Iterator[tuple[int, slice]]:
    return enumerate(itertools.starmap(slice, itertools.pairwise([0, *ends.tolist()])))


@own_op("grouped_rows(Tensor a, Tensor b, Tensor ends) -> Tensor")
def _grouped_rows(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    result = a.new_zeros(len(a), b.shape[2])
    for group, rows in _groups(ends):
        torch.mm(a[rows], b[group], out=result[rows])
    return result


def _terms_by_group(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    result = a.new_empty(len(ends), len(a), b.shape[1])
    for group, terms in _groups(ends):
        torch.mm(a[:, terms], b[terms], out=result[group])
    return result


_grouped_terms = own_op("grouped_terms(Tensor a, Tensor b, Tensor ends) -> Tensor")(_terms_by_group)


def _is_aligned(x: Tensor) -> bool:
    """By columns if its strides allow that, and else by rows."""
    for y in x.mT, x:
        if y.stride(-1) == 1 and y.stride(-2) >= max(y.shape[-1], 1):
            return y.stride(-2) * y.itemsize % _ALIGNMENT == 0
    return False


def _fit_together(a: Tensor, b: Tensor, ends: Tensor | None) -> bool:
    if not {a.dim(), b.dim()} <= {2, 3} or a.shape[-1] != b.shape[-2]:
        return False
    batches = [x.shape[:1] for x in (a, b) if x.dim() == 3]
    if ends is None:
        return len(batches) == 2 and batches[0] == batches[1]
    return ends.dtype == torch.int32 and ends.dim() == 1 and batches in ([], [ends.shape])


def _with_aligned_rows(x: Tensor) -> Tensor:
    if not (spare := -x.shape[-1] % (_ALIGNMENT // x.itemsize)):
        return x.contiguous()
    strides = x.new_empty(*x.shape[:-1], x.shape[-1] + spare).stride()
    return x.new_empty_strided(x.shape, strides).copy_(x)


@decomposition("_grouped_mm", trial=None)
def _grouped_mm(a: Tensor, b: Tensor, ends: Any, bias: Any, dtype: torch.dtype | None) -> Tensor:
    """Rows past the last end, which torch leaves undefined, are zeros."""
    is_float = a.dtype in (torch.float32, torch.float16, torch.bfloat16)
    is_usual = is_float and a.dtype == b.dtype == (dtype or a.dtype) and bias is None
    fits = is_usual and _fit_together(a, b, ends) and _is_aligned(a) and _is_aligned(b)
    require(fits, MISFIT)
    if ends is None:
        return _with_aligned_rows(a.bmm(b))
    is_empty = not (a.numel() and b.numel() and len(ends))
    if a.dim() == b.dim():
        shape = len(ends), len(a), b.shape[1]
        is_large = torch.Size(shape).numel() * a.itemsize > _MOST_TILED_BYTES
        multiply = _terms_by_group if is_large else _grouped_terms
        return _with_aligned_rows(a.new_zeros(shape) if is_empty else multiply(a, b, ends))
    if is_empty:
        return _with_aligned_rows(a.new_zeros(a.shape[-2], b.shape[-1]))
    if a.dim() == 2:
        return _with_aligned_rows(_grouped_rows(a, b, ends))
    return _with_aligned_rows(_grouped_rows(b.mT, a.mT, ends).mT)
