"""Whether strided views touch the same memory."""

import functools

import numpy as np
from numpy.lib.stride_tricks import as_strided

from eagerbackend._ir.pending import Layout


def overlaps_itself(layout: Layout) -> bool:
    """May answer yes for an exotic layout that does not."""
    end = 1
    for stride, size in sorted(zip(layout.strides, layout.shape, strict=True)):
        if size > 1:
            if stride < end:
                return 0 not in layout.shape
            end += stride * (size - 1)
    return False


@functools.lru_cache(maxsize=4096)
def conflict(written: Layout, other: Layout, distance: int, pointwise: bool) -> bool:
    """Whether writing one view could change what is read from another, `distance` bytes on."""
    if pointwise and distance == 0 and _same_elements(written, other):
        return False
    # numpy solves this exactly, from addresses alone; the memory behind them is never touched.
    anchor = np.zeros(1, np.uint8)
    a, b = _phantom(anchor, written, max(-distance, 0)), _phantom(anchor, other, max(distance, 0))
    try:
        return bool(np.shares_memory(a, b, max_work=10_000))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _same_elements(a: Layout, b: Layout) -> bool:
    """Torch refuses some views that differ only in the stride of a dimension of size 1."""
    return (a.shape, a.strides, a.dtype.itemsize) == (b.shape, b.strides, b.dtype.itemsize)


def _phantom(anchor: np.ndarray, layout: Layout, offset: int) -> np.ndarray:
    size = layout.dtype.itemsize
    strides = (offset, *(stride * size for stride in layout.strides), 1)
    return as_strided(anchor, (2, *layout.shape, size), strides)[1]
