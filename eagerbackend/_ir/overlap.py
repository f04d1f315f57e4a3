"""Whether strided views touch the same memory."""

import numpy as np
from numpy.lib.stride_tricks import as_strided

from eagerbackend._ir.recipe import Layout


def overlaps_itself(layout: Layout) -> bool:
    """May answer yes for an exotic layout that does not."""
    end = 1
    for stride, size in sorted(zip(layout.strides, layout.shape, strict=True)):
        if size > 1:
            if stride < end:
                return 0 not in layout.shape
            end += stride * (size - 1)
    return False


def conflict(
    written: Layout, start: int, other: Layout, other_start: int, *, pointwise: bool
) -> bool:
    """Whether writing one view could change what is read from another. The sizes may be traced."""
    if written.dtype.itemsize == other.dtype.itemsize:
        # Torch refuses some views that differ only in the stride of a dimension of size 1.
        if pointwise and start == other_start and written[1:] == other[1:]:
            return False
        periods = (stride for stride in written.strides if stride > 1)
        views = (written, start), (other, other_start)
        if any(_are_apart(*(_within(*view, p) for view in views)) for p in (None, *periods)):
            return False
    distance = int(other_start * other.dtype.itemsize - start * written.dtype.itemsize)
    written, other = written.with_sizes(int), other.with_sizes(int)
    # numpy solves this exactly, from addresses alone; the memory behind them is never touched.
    anchor = np.zeros(1, np.uint8)
    a, b = _phantom(anchor, written, max(-distance, 0)), _phantom(anchor, other, max(distance, 0))
    try:
        return bool(np.shares_memory(a, b, max_work=10_000))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _within(layout: Layout, start: int, period: int | None) -> tuple[int, int] | None:
    """The part of each period that a view keeps to, as a column does in each row."""
    if period is None:
        return start, start + layout.span
    start = end = start % period
    for size, stride in zip(layout.shape, layout.strides, strict=True):
        end += 0 if size == 1 or stride % period == 0 else (size - 1) * stride
    return (start, end + 1) if end < period else None


def _are_apart(a: tuple[int, int] | None, b: tuple[int, int] | None) -> bool:
    return a is not None and b is not None and (a[1] <= b[0] or b[1] <= a[0])


def _phantom(anchor: np.ndarray, layout: Layout, offset: int) -> np.ndarray:
    size = layout.dtype.itemsize
    strides = (offset, *(stride * size for stride in layout.strides), 1)
    return as_strided(anchor, (2, *layout.shape, size), strides)[1]
