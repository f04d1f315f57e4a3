"""Views that hold little of the memory that they span."""

import math

import torch

from eagerbackend._core.torch_internals import native
from eagerbackend._frontend.foreign import SNAPSHOT_BYTES
from eagerbackend._frontend.signature import is_ordinary
from eagerbackend._runtime.storage import layout_of

_SPARSEST = 4  # up to so many times as much memory as is wanted costs less than picking it out


def _own_shape(tensor: torch.Tensor) -> list[int]:
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return [size if stride else min(size, 1) for size, stride in pairs]


def held_bytes(tensor: torch.Tensor) -> int:
    return math.prod(_own_shape(tensor)) * tensor.itemsize


def is_wasteful(moved: int, wanted: int) -> bool:
    return moved > max(SNAPSHOT_BYTES, _SPARSEST * wanted)


def is_thin(tensor: torch.Tensor) -> bool:
    if not is_ordinary(tensor) or tensor.is_contiguous():
        return False
    return is_wasteful(layout_of(tensor).nbytes, held_bytes(tensor))


def unexpanded(tensor: torch.Tensor) -> torch.Tensor:
    """A plain view in which each expanded dimension has size 1."""
    with native():
        return tensor.as_strided(_own_shape(tensor), tensor.stride())


def packed(plain: torch.Tensor) -> torch.Tensor:
    """A copy with no gaps, in the same order. Its expanded dimensions stay so."""
    with native():
        return unexpanded(plain).clone().expand(plain.shape)
