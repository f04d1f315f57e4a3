"""Views that hold little of the memory that they span."""

import math

import torch

from eagerbackend._ir.recipe import Layout

CHEAP_BYTES = 256 << 10  # to copy, wanted or not
_SPARSEST = 4  # up to so many times as much memory as is wanted costs less than picking it out


def _own_shape(tensor: torch.Tensor) -> list[int]:
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return [size if stride else min(size, 1) for size, stride in pairs]


def held_bytes(tensor: torch.Tensor) -> int:
    return math.prod(_own_shape(tensor)) * tensor.itemsize


def is_wasteful(moved: int, wanted: int) -> bool:
    return moved > max(CHEAP_BYTES, _SPARSEST * wanted)


def is_thin(tensor: torch.Tensor) -> bool:
    if tensor.is_contiguous():
        return False
    return is_wasteful(
        Layout(tensor.dtype, tensor.shape, tensor.stride()).nbytes, held_bytes(tensor)
    )


def unexpanded(tensor: torch.Tensor) -> torch.Tensor:
    """A view in which each expanded dimension has size 1."""
    return tensor.as_strided(_own_shape(tensor), tensor.stride())


def packed(view: torch.Tensor) -> torch.Tensor:
    """A copy with no gaps, in the same order. Its expanded dimensions stay so."""
    return unexpanded(view).clone().expand(view.shape)
