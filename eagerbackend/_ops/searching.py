"""Places in sorted sequences, by the same bisection as torch's, so also where they are unsorted."""

from typing import Any

from eagerbackend._core.dtypes import widened
from eagerbackend._ir.value import Value, apply, where
from eagerbackend._ops.indexing import checked, take_along
from eagerbackend._ops.rule import Call, require, rule

_STEPS_AT_ONCE = 4  # so that lengths of about the same order share a kernel


@rule("searchsorted", has_indices=True)
def _searchsorted(
    call: Call,
    sequence: Value,
    x: Value,
    right: bool = False,
    side: str | None = None,
    sorter: Value | None = None,
    **_: Any,
) -> Value:
    length, x = sequence.shape[-1], x.to(call.common).to(widened(call.common))
    require(length, "its input is empty")
    if sorter is not None:
        checked(call, sorter, length)
    rank = max(x.rank, 1)

    def element(source: Value, position: Value) -> Value:
        source = source.unsqueeze(*range(rank - source.rank))
        return take_along(call, source, rank - 1, position)

    end = call.number(length, call.index_dtype).expand(x.shape or (1,))
    start, reach = end.like(0), 1
    while reach <= length:
        reach <<= _STEPS_AT_ONCE
        for _step in range(_STEPS_AT_ONCE):
            middle = start + apply("shr", end - start, 1)
            seen = element(sequence, middle if sorter is None else element(sorter, middle))
            seen = seen.to(call.common).to(x.dtype)
            is_before = (seen > x if right or side == "right" else seen >= x) | start.eq(end)
            start, end = where(is_before, start, middle + 1), where(is_before, middle, end)
    return start if x.rank else start.squeeze([0])


@rule("bucketize.Tensor bucketize.Tensor_out")
def _bucketize(call: Call, x: Value, boundaries: Value, right: bool = False, **_: Any) -> Value:
    return _searchsorted(call, boundaries, x, right)
