"""Running sums on a GPU, in linear time: within blocks, and then over the blocks' totals."""

import math
from collections.abc import Callable
from typing import Any

from eagerbackend._core.sizes import smaller
from eagerbackend._ir.value import Value, apply, where
from eagerbackend._ops.indexing import take_along
from eagerbackend._ops.rule import Call, require, rule

_BLOCK = 64
_HEADROOM = 2.0**32


def _running_sums(call: Call, x: Value, dim: int, term: Callable[[Value], Value]) -> Value:
    """Of `term` of each element of the operand `x`."""
    length, rank = x.shape[dim], x.rank

    def sums(first: Value, last: Value) -> Value:
        """For vectors of positions that are less than a block apart."""
        steps = call.coordinate([smaller(length, _BLOCK)], 0).along(0, rank + 1)
        first, last = (end.along(dim + 1, rank + 1) for end in (first, last))
        terms = term(take_along(call, x.unsqueeze(0), dim + 1, first + steps))
        terms = where(first + steps <= last, terms, 0)
        return call.reduce("sum", terms, [0], _BLOCK, range(rank + 1)).squeeze([0])

    own = call.coordinate([length], 0)
    within = sums(own & -_BLOCK, own)
    if length <= _BLOCK:
        return within
    starts = call.positions([(length - 1) // _BLOCK], [_BLOCK])
    before = _running_sums(call, sums(starts, starts + (_BLOCK - 1)), dim, lambda total: total)
    block = apply("quotient", own, _BLOCK).along(dim, rank)
    return within + where(block > 0, take_along(call, call.materialize(before), dim, block - 1), 0)


@rule("cumsum", gpu_only=True)
def _cumsum(call: Call, x: Value, dim: int, **_: Any) -> Value:
    require(x.rank, "its input is 0-d")

    def term(x: Value) -> Value:
        x = x.to(call.dtype)
        return x.widened() if x.is_float or x.dtype == "i64" else x.to("i32")

    total = _running_sums(call, x, dim % x.rank, term)
    if call.dtype != "f32":
        return total
    # Torch's running total is a float64, which comes back from overflow.
    shrunk = _running_sums(call, x, dim % x.rank, lambda x: term(x) * (1 / _HEADROOM))
    return where(abs(total) < math.inf, total, shrunk * _HEADROOM)
