"""Small plain tensors that torch's CPU kernels treat as they would treat the real ones.

Running the op on them validates the call and gives the dtypes and stride order of its results.
Meta kernels would not do: they are slower, accept calls that CPU kernels reject, and order strides
differently. What the stand-ins keep of the real layouts is guarded, so that they stand for all
calls that pass those guards.
"""

import itertools
import math
from collections.abc import Container, Iterable, Sequence
from typing import Any

import torch

from eagerbackend._core.errors import NoKernel
from eagerbackend._core.sizes import hint, hints
from eagerbackend._ir.recipe import Layout

_SMALL = 4096


class StandIns:
    """Sizes above 1 are replaced by their rank among all of them, which keeps every comparison.

    Those in `kept` stay as they are, and so do all if they are small. Only equality is then kept
    between them and the rest. Wide gaps in memory are always narrowed.
    """

    def __init__(
        self,
        layouts: Sequence[Layout],
        shapes: Iterable[Sequence[int]],
        *,
        kept: Iterable[int] = (),
        indexes: bool,
    ) -> None:
        shapes = [*shapes, *(layout.shape for layout in layouts)]
        self._real = {hint(size): size for shape in shapes for size in shape if size > 1}
        self._indexes = indexes
        sizes, fixed = sorted(self._real), set(hints(kept))
        is_index = (not layout.dtype.is_floating_point for layout in layouts)
        has_ties = any(map(_has_tied_strides, layouts))
        if (indexes and any(is_index)) or has_ties:
            sorted(self._real.values())  # torch compares their sizes too

        largest = max((math.prod(hints(shape)) for shape in shapes), default=0)
        if (fixed and has_ties) or largest * math.prod(sizes[-3:]) <= _SMALL**2:
            fixed.update(sizes)
        self._small = _ranks([size for size in sizes if size not in fixed], fixed)
        self.layouts = [self._shrunk(layout) for layout in layouts]
        for position, actual in enumerate(layout.with_sizes(hint) for layout in layouts):
            if self.are_exact and actual.span <= _SMALL:
                self.layouts[position] = actual

    @property
    def are_exact(self) -> bool:
        """Whether they have the real sizes."""
        return not self._small

    def size(self, size: int) -> int:
        return self._small.get(size, size)

    def tensors(self) -> list[torch.Tensor]:
        found = []
        for layout in self.layouts:
            # Zero is a valid index, and one a valid divisor.
            value = 0 if self._indexes and not layout.dtype.is_floating_point else 1
            memory = torch.full((layout.span,), value, dtype=layout.dtype, device="cpu")
            found.append(memory.as_strided(*layout[1:]))
        return found

    def real_shape(self, result: torch.Tensor) -> tuple[int, ...]:
        """For a result whose sizes are all those of operands."""
        real = {0: 0, 1: 1} | {self.size(value): size for value, size in self._real.items()}
        if not real.keys() >= set(result.shape):
            raise NoKernel("its result has an unusual shape")
        return tuple(real[size] for size in result.shape)

    def fits(self, shape: Sequence[int], result: torch.Tensor) -> bool:
        """Whether `result` stands for one of `shape`, whose sizes are all those of operands."""
        return tuple(map(self.size, hints(shape))) == result.shape

    def strides_for(self, shape: Sequence[int], result: torch.Tensor) -> tuple[int, ...]:
        """The strides of a result of `shape`, where the stand-ins gave `result`."""
        small = result.stride()
        pairs = zip(result.shape, small, _dense_strides(result.shape, small), strict=True)
        is_dense = not result.numel() or all(size == 1 or a == b for size, a, b in pairs)
        if not is_dense or result.storage_offset():
            raise NoKernel("its result has an unusual layout")
        # A dimension of size 1 shares its stride with another, which shows no order between them.
        return _dense_strides([int(n) if hint(n) < 2 else n for n in shape], small)

    def _shrunk(self, layout: Layout) -> Layout:
        """With strides in the same order, that leave gaps where the real ones do."""
        shape = tuple(map(self.size, hints(layout.shape)))
        shrunk = {0: 0}
        real_end = small_end = 1
        for stride in sorted(set(layout.strides) - {0}):
            next_up = max(shrunk.values()) + 1
            shrunk[stride] = (
                next_up if stride < real_end else max(small_end + (stride > real_end), next_up)
            )
            for real, small, own in zip(layout.shape, shape, layout.strides, strict=True):
                if own is stride and real > 1:
                    real_end = max(real_end, stride * real)
                    small_end = max(small_end, shrunk[stride] * small)
        return Layout(layout.dtype, shape, tuple(shrunk[stride] for stride in layout.strides))


def miniatures(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Contiguous stand-ins, for a check. Sizes up to 4 stay, and the rest keep their order."""
    small = _ranks(sorted({size for t in tensors for size in t.shape if size > 4}), taken=(3, 4))
    shapes = ([small.get(size, size) for size in t.shape] for t in tensors)
    return [
        torch.full(shape, t.is_floating_point(), dtype=t.dtype, device="cpu")
        for shape, t in zip(shapes, tensors, strict=True)
    ]


def _ranks(ascending: Sequence[int], taken: Container[int]) -> dict[int, int]:
    """What each size becomes, if that is less."""
    ranks, rank = {}, 2
    for size in ascending:
        rank = min(size, next(n for n in itertools.count(rank + 1) if n not in taken))
        if rank < size:
            ranks[size] = rank
    return ranks


def _has_tied_strides(layout: Layout) -> bool:
    long = [hint(s) for n, s in zip(layout.shape, layout.strides, strict=True) if n > 1 and s]
    return len(set(long)) < len(long)


def _dense_strides(shape: Sequence[Any], order: Sequence[int]) -> tuple[int, ...]:
    return tuple(
        math.prod(max(n, 1) for n, other in zip(shape, order, strict=True) if other < stride)
        for stride in order
    )
