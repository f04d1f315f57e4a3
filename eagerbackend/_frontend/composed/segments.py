"""`segment_reduce`, as a scatter. An element outside all segments goes to a spare one."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from eagerbackend._frontend.composed.decompositions import BAD_DATA, MISFIT, decomposition
from eagerbackend._frontend.composed.places import gather_inside
from eagerbackend._ops.rule import require

_KINDS = {"sum": "sum", "mean": "sum", "prod": "prod", "max": "amax", "min": "amin"}
_UNITS = {"sum": 0, "prod": 1, "amax": -math.inf, "amin": math.inf}


class _Segments:
    """`places` has the segment of each element, and `lengths` broadcast with the result."""

    def __init__(
        self, x: Tensor, lengths: Any = None, offsets: Any = None, axis: int = 0, **_: Any
    ) -> None:
        given = lengths if offsets is None else offsets
        require(given is not None and given.dtype in (torch.int32, torch.int64), MISFIT)
        fits = -x.dim() <= axis < x.dim() and axis % x.dim() == given.dim() - 1
        require(
            fits and x.is_floating_point() and x.shape[: axis % x.dim()] == given.shape[:-1], MISFIT
        )
        require(x.numel() and given.numel(), "its input is empty")
        edges = F.pad(lengths.cumsum(-1), (1, 0)) if offsets is None else offsets.contiguous()
        self.dim, self.count = axis % x.dim(), edges.shape[-1] - 1
        own = torch.arange(x.shape[axis], device=x.device).expand(x.shape[: self.dim + 1])
        places = torch.searchsorted(edges, own.contiguous(), right=True) - 1
        places, rest = places.where(places >= 0, self.count), [1] * (x.dim() - given.dim())
        self.places = places.view(*places.shape, *rest)
        self.lengths = edges.diff().view(*given.shape[:-1], self.count, *rest)

    def joined(self, x: Tensor, kind: str, start: float) -> Tensor:
        shape = [self.count + 1 if d == self.dim else n for d, n in enumerate(x.shape)]
        places = self.places.clamp(0, self.count).expand_as(x)
        totals = x.new_full(shape, start).scatter_reduce_(self.dim, places, x, kind)
        return totals.narrow(self.dim, 0, self.count).clone(memory_format=torch.contiguous_format)

    def spread(self, totals: Tensor) -> Tensor:
        own: Tensor = gather_inside(totals, self.dim, self.places)
        return own.masked_fill(self.places == self.count, 0)


@decomposition("segment_reduce", trial=None)
def _reduce(x: Tensor, kind: str, *, initial: float | None = None, **how: Any) -> Tensor:
    require(kind in _KINDS and how.get("indices") is None, MISFIT)
    segments, lengths = _Segments(x, **how), how.get("lengths")
    if lengths is not None and not how.get("unsafe"):
        is_whole = (lengths.sum(-1) == x.shape[segments.dim]).all()
        require((is_whole & (lengths >= 0).all()).item(), BAD_DATA)
    totals = segments.joined(x, _KINDS[kind], _UNITS[_KINDS[kind]] if initial is None else initial)
    if kind != "mean":
        return totals
    return totals / (segments.lengths if initial is None else segments.lengths.clamp(min=1))


@decomposition("_segment_reduce_backward", trial=None)
def _backward(grad: Tensor, result: Tensor, x: Tensor, kind: str, **how: Any) -> Tensor:
    require(kind in _KINDS and kind != "prod" and grad.numel(), "there is no rule for it")
    segments = _Segments(x, **how)
    if kind in ("sum", "mean"):
        return segments.spread(grad if kind == "sum" else grad / segments.lengths)
    wins, shares = (x == segments.spread(result)) | x.isnan(), segments.spread(grad)
    ties = segments.spread(segments.joined(wins.int(), "sum", 0))
    # Torch divides only a positive gradient among ties.
    return torch.where(shares > 0, shares / ties, shares).masked_fill(~wins, 0).contiguous()
