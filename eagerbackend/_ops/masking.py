"""Moves elements by places that need no check: a flat mask's true ones, or a sort's order."""

from collections.abc import Callable, Iterator, Sequence

from eagerbackend._ir.value import Value, where
from eagerbackend._ops import formulas as f
from eagerbackend._ops.indexing import LEAST_ROW, take_along
from eagerbackend._ops.rule import Call, rule
from eagerbackend._ops.scans import running_count

_BLOCK = 4096

# Gives a part of a flat operand as the rows of a matrix.
Rows = Callable[[Value], Value]


def _places(call: Call, mask: Value) -> Iterator[tuple[Rows, Value]]:
    """For each part of the mask: how many of the elements before a true one are true.

    A CPU's scan has a thread for each row, so there the mask is cut into blocks and a rest.
    """
    (length,) = mask.shape
    dtype = "i32" if length < 1 << 31 else "i64"
    if call.target.is_gpu:
        yield lambda x: x.unsqueeze(0), running_count(call, mask, 0, dtype).unsqueeze(0) - 1
        return
    count = (length - 1) // _BLOCK

    def blocks(x: Value) -> Value:
        return x.unflatten(0, (count, _BLOCK))

    def rest(x: Value) -> Value:
        return x.narrow(0, count * _BLOCK, length - count * _BLOCK).unsqueeze(0)

    within = call.reduce("sum", blocks(mask).to(dtype), [1])
    ends = call.materialize(call.scan("sum", within, 0) - 1)
    yield blocks, ends - within + running_count(call, blocks(mask), 1, dtype)
    yield rest, ends.narrow(0, count - 1, 1) + running_count(call, rest(mask), 1, dtype)


@rule("take_masked")
def _take_masked(
    call: Call, x: Value, mask: Value, size: Sequence[int], filler: int | None = None
) -> Value:
    """The other elements go to spare places: each row's has a cache line to itself."""
    (count,) = size
    taken = call.temporary(x.dtype, [count + LEAST_ROW * (1 + x.shape[0] // _BLOCK)])
    if filler is not None:
        call.write(taken, taken.like(filler))
    for rows, places in _places(call, mask):
        spare = call.positions((places.shape[0], 1), (LEAST_ROW, 0), count).to(places.dtype)
        shift = where(rows(mask), f.minimum(places, spare), spare).to(call.index_dtype)
        first = taken.narrow(0, 0, 1).expand(places.shape)
        call.scatter(first, shift, rows(x), [] if call.target.is_gpu else [1], accumulate=False)
    return taken.narrow(0, 0, count)


@rule("true_places")
def _true_places(call: Call, mask: Value, size: Sequence[int]) -> Value:
    return _take_masked(call, call.coordinate(mask.shape, 0), mask, size, filler=-1)


@rule("spread_masked")
def _spread_masked(call: Call, values: Value, mask: Value) -> Value:
    result = call.result(0, mask.shape)
    for rows, places in _places(call, mask):
        call.write(rows(result), take_along(call, values.unsqueeze(0), 1, places))
    return result


@rule("gather_inside", has_indices=True)
def _gather_inside(call: Call, x: Value, dim: int, index: Value) -> Value:
    return take_along(call, x, dim % x.rank, index)


@rule("unpermute", has_indices=True)
def _unpermute(call: Call, x: Value, order: Value) -> Value:
    """No two writes collide, so each has its own thread."""
    result = call.result(0, x.shape)
    shift = f.clamp(order.to(call.index_dtype), 0, call.number(x.shape[0] - 1, call.index_dtype))
    call.scatter(result.narrow(0, 0, 1).expand(x.shape), shift, x, [], accumulate=False)
    return result
