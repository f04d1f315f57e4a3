"""Pooling on a CPU. Masks stand in for padding, and the loops follow the input's memory, so that
vectors run along the width or along the channels."""

import functools
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence

from eagerbackend._core.kernel import NO_BUFFER
from eagerbackend._ir.step import IndexMap, contiguous_strides
from eagerbackend._ir.value import Number, Value, broadcast_map, where
from eagerbackend._ops import formulas as f
from eagerbackend._ops.rule import Call
from eagerbackend._ops.windows import Slide

_MOST_UNROLLED = 9
_LONG_STRIDE = 24  # from here on a row's windows are taken one by one
_JOINS = {"max": f.maximum, "min": f.minimum, "sum": Value.__add__}
_FILLERS = {"max": -math.inf, "sum": 0.0}


def _masked_taps(call: Call, x: Value, along: dict[int, Slide], filler: Number) -> Value:
    """The memory `x`, with a last dimension for the taps along each of some others."""
    masks, rank = [], x.rank
    for dim, s in along.items():
        x = x.windows(dim, -s.padding, (s.outputs, s.taps), (s.stride, s.dilation))
        x = x.permute(*(d for d in range(x.rank) if d != dim + 1), dim + 1)
    for tap_dim, (dim, s) in enumerate(along.items(), rank):
        if s.padding > 0 or (s.outputs - 1) * s.stride + s.span - s.padding > s.inputs:
            strides = tuple({dim: s.stride, tap_dim: s.dilation}.get(d, 0) for d in range(x.rank))
            place = Value(
                "index", "i32", x.shape, attr=IndexMap(NO_BUFFER, "i32", -s.padding, strides)
            )
            masks.append((place >= 0) & (place < call.number(s.inputs, "i32")))
    if not masks:
        return x.widened()
    inside = functools.reduce(operator.and_, masks)
    read = Value("load", x.dtype, x.shape, (inside,), broadcast_map(x, x.shape))
    return where(inside, read.widened(), filler)


def _each_tap(taps: Value, rank: int) -> list[Value]:
    """In torch's order."""
    found = []
    for place in itertools.product(*map(range, taps.shape[rank:])):
        tap = taps
        for dim, at in enumerate(place, rank):
            tap = tap.narrow(dim, at, 1)
        found.append(tap.squeeze(range(rank, taps.rank)))
    return found


def over_taps(
    call: Call, kind: str, taps: Value, order: Sequence[int], *, along_taps: bool = False
) -> Value:
    """Reduces the last dimensions, with the others in this `order`. Vectors run along the last of
    those, or else along the taps."""
    dims, count = range(len(order), taps.rank), math.prod(taps.shape[len(order) :])
    if count <= _MOST_UNROLLED:
        return functools.reduce(_JOINS[kind], _each_tap(taps, len(order)))
    loops = [*order, *dims] if along_taps else [*order[:-1], *dims, order[-1]]
    return call.reduce(kind, taps, dims, count, loops).squeeze(dims)


def pooled(call: Call, kind: str, x: Value, along: dict[int, Slide]) -> Value:
    """The max or the sum of each window. A large one is taken a dimension at a time."""
    order, passes = x.attr.memory_order, [along]
    if math.prod(s.taps for s in along.values()) > _MOST_UNROLLED:
        passes = [{dim: along[dim]} for dim in order if dim in along]
    for some in passes:
        taps = _masked_taps(call, x, some, _FILLERS[kind])
        is_long = order[-1] in some and some[order[-1]].stride >= _LONG_STRIDE
        x = call.materialize(over_taps(call, kind, taps, order, along_taps=is_long), order)
    return x


def _by_phases(
    call: Call, result: Value, along: dict[int, Slide], total: Callable[..., Value], *more: Value
) -> None:
    """The inputs that lie a stride apart read the outputs as a window that slides by one. They get
    the `total` for those slides, and for their part of any `more` values of the inputs' shape."""
    by_shape = defaultdict(list)
    for phases in itertools.product(*(range(min(s.stride, s.inputs)) for s in along.values())):
        own, readers = [result, *more], {}
        for (dim, s), phase in zip(along.items(), phases, strict=True):
            last, tap = divmod(phase + s.padding, s.stride)  # the first input's last window
            count, taps = len(range(phase, s.inputs, s.stride)), len(range(tap, s.taps, s.stride))
            own = [x.narrow(dim, phase, count, s.stride) for x in own]
            readers[dim] = Slide(s.outputs, count, taps, 1, taps - 1 - last, 1)
        is_read = all(s.taps > 0 for s in readers.values())
        value = total(readers, *own[1:]) if is_read else result.like(0)
        counts = tuple(s.outputs for s in readers.values())
        by_shape[counts].append((own[0], value.to(result.dtype).expand(own[0].shape)))
    for writes in by_shape.values():
        call.write_together(writes)


def spread(call: Call, shares: Value, result: Value, along: dict[int, Slide]) -> None:
    """Gives each input the sum of the `shares` of its windows."""
    _by_phases(call, result, along, lambda readers: pooled(call, "sum", shares, readers))


def spread_to_winners(
    call: Call, grad: Value, winners: Value, result: Value, along: dict[int, Slide]
) -> None:
    """Gives each input the sum of `grad` over the windows that it has won."""
    order, sides = result.attr.memory_order, result.shape[-len(along) :]
    grad, winners = (
        x if x.attr.memory_order[-1] == order[-1] else call.materialize(x, order)
        for x in (grad, winners)
    )

    def total(readers: dict[int, Slide], own: Value) -> Value:
        grads, won = (_masked_taps(call, x, readers, 0) for x in (grad, winners))
        is_own = won.to("i32").eq(own.unsqueeze(*range(own.rank, won.rank)))
        return over_taps(call, "sum", where(is_own, grads, 0), order)

    places = IndexMap(NO_BUFFER, "i32", 0, contiguous_strides(sides))
    _by_phases(
        call, result, along, total, Value("index", "i32", sides, attr=places).expand(result.shape)
    )


def first_maxima(
    call: Call, x: Value, along: dict[int, Slide], best: Value, position: Value, counts: Value
) -> Value:
    """Where each of the `best` lies. The last two are as the rule has them, by (output, tap, ...).
    Torch picks the first maximum, but the last NaN."""
    order, pairs = x.attr.memory_order, range(0, position.rank, 2)
    taps = _masked_taps(call, x, along, -math.inf)
    position, counts = (
        y.expand(position.shape).permute(*pairs, *(dim + 1 for dim in pairs))
        for y in (position, counts)
    )
    is_best = taps.eq(best.unsqueeze(*range(x.rank, taps.rank))) & counts
    rank = where(f.isnan(taps), -1 - position, where(is_best, position, 2**31 - 1))
    winner = over_taps(call, "min", rank, order)
    return call.materialize(where(winner < 0, -1 - winner, winner), order)
