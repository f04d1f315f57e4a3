"""What torch's Fourier functions call beside the transforms, which are in `_ops/fourier.py`."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from eagerbackend._frontend.composed.decompositions import MISFIT, as_in_torch, decomposition
from eagerbackend._frontend.composed.places import select_inside
from eagerbackend._ops.rule import require

as_in_torch("constant_pad_nd", applies=lambda x, *_: x.is_complex())


@decomposition("unfold_backward", trial=None)
def _overlap_and_add(grad: Tensor, shape: Sequence[int], dim: int, size: int, step: int) -> Tensor:
    """Each place sums its terms, from the last window that has begun by then backwards."""
    require(grad.numel(), "its gradient is empty")
    require(shape, "its input is 0-d")
    require(-len(shape) <= dim < len(shape) and step > 0, MISFIT)
    length = shape[dim := dim % len(shape)]
    count = (length - size) // step + 1
    require(grad.shape == (*shape[:dim], count, *shape[dim + 1 :], size), MISFIT)
    places = torch.arange(length, device=grad.device)[:, None]
    earlier = torch.arange(min(-(-size // step), count), device=grad.device)
    windows = (places // step).clamp(max=count - 1) - earlier
    offsets = places - windows * step
    terms = grad.movedim(dim, -2).flatten(-2)
    terms = select_inside(terms, len(shape) - 1, (windows * size + offsets).view(-1))
    terms = terms.unflatten(-1, windows.shape).where((windows >= 0) & (offsets < size), 0)
    return terms.sum(-1, dtype=grad.dtype).movedim(-1, dim).contiguous()


def _contiguous(name: str, *args: Any) -> Any:
    """Torch lays out an empty `out` otherwise than a new result."""
    return getattr(torch.ops.aten, name)(*args).contiguous()


for _name in ("_fft_c2c", "_fft_r2c", "_fft_c2r"):
    decomposition(f"{_name}.out", trial=None)(functools.partial(_contiguous, _name))
