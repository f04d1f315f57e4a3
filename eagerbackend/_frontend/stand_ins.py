"""Small plain tensors that torch's CPU kernels treat as they would treat the real ones.

Running the op on them validates the call and gives the dtypes and stride order of its results.
Meta kernels would not do: they are slower, accept calls that CPU kernels reject, and order strides
differently.
"""

import math
from collections.abc import Iterable, Sequence

import torch

from eagerbackend._core.errors import NoKernel
from eagerbackend._ir.pending import Layout
from eagerbackend._ops.rule import Rule
from eagerbackend._runtime.transfer import span

_SMALL = 4096


class StandIns:
    """Sizes above 1 are replaced by their rank among all of them, which keeps every comparison."""

    def __init__(self, layouts: Sequence[Layout], shapes: Iterable[Sequence[int]], rule: Rule):
        shapes = [*shapes, *(layout.shape for layout in layouts)]
        largest = max(
            [math.prod(s) for s in shapes] + [span(x.shape, x.strides) for x in layouts], default=0
        )
        sizes = sorted({size for shape in shapes for size in shape if size > 1})
        self._indexing = rule.gpu_only
        self._sizes = {}
        if not rule.exact_probe and largest * math.prod(sizes[-3:]) > _SMALL**2:
            self._sizes = {size: min(size, rank + 3) for rank, size in enumerate(sizes)}

    def shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(self._sizes.get(size, size) for size in shape)

    def tensor(self, layout: Layout) -> torch.Tensor:
        shape = self.shape(layout.shape)
        strides = _shrunk_strides(layout, shape) if self._sizes else layout.strides
        # Zero is a valid index, and one a valid divisor.
        value = 0 if self._indexing and not layout.dtype.is_floating_point else 1
        memory = torch.full((span(shape, strides),), value, dtype=layout.dtype, device="cpu")
        return memory.as_strided(shape, strides)

    def strides_for(self, shape: Sequence[int], result: torch.Tensor) -> tuple[int, ...]:
        """The strides of a result of `shape`, where the stand-ins gave `result`."""
        if self.shape(shape) != result.shape or result.storage_offset():
            raise NoKernel("its result has an unusual shape")
        small = result.stride()
        if not self._sizes:
            return small
        return tuple(
            math.prod(max(n, 1) for n, other in zip(shape, small, strict=True) if other < stride)
            for stride in small
        )


def _shrunk_strides(layout: Layout, shape: Sequence[int]) -> tuple[int, ...]:
    """Strides in the same order, that leave gaps where the real ones do."""
    shrunk = {0: 0}
    real_end = small_end = 1
    for stride in sorted(set(layout.strides) - {0}):
        next_up = max(shrunk.values()) + 1
        shrunk[stride] = (
            next_up if stride < real_end else max(small_end + (stride > real_end), next_up)
        )
        for real, small, own in zip(layout.shape, shape, layout.strides, strict=True):
            if own == stride and real > 1:
                real_end = max(real_end, stride * real)
                small_end = max(small_end, shrunk[stride] * small)
    return tuple(shrunk[stride] for stride in layout.strides)
