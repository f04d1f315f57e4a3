"""Writes whose places may collide. One thread takes them in torch's order, for each column.

On a GPU each run of equal places has threads of its own, which keep that order. Where there are
too many places to compare each with each, they are sorted, and runs are joined in blocks. Neither
needs atomics, so every launch gives the same bits.
A CPU's threads share the terms of an extreme or of integers, whose order does not matter.
"""

import functools
import math
from collections.abc import Sequence

from eagerbackend._core.dtypes import HALVES, ITEMSIZE
from eagerbackend._core.kernel import GPU_BUSY_THREADS, Accumulation, identity_of, kind_of
from eagerbackend._core.sizes import larger, smaller
from eagerbackend._ir.step import IndexMap
from eagerbackend._ir.trace import GPU_SERIAL_LIMIT
from eagerbackend._ir.value import Value, broadcast_shapes, where
from eagerbackend._ops import formulas as f
from eagerbackend._ops import gpu_scans
from eagerbackend._ops.indexing import LEAST_ROW, moved, shift_along, take_along
from eagerbackend._ops.rule import Call, require
from eagerbackend._ops.sorting import first_in_order

NO_ACCUMULATION = "there is no kernel that accumulates in this dtype"
_BLOCK = 32
_THIN = 32  # with so many places for each column, sorting them is quicker
_SHORT_LOOP, _LONG_LOOP = 32, 256  # that is quicker than comparing the places, or sorting them
_FEW_COLUMNS, _MOST_COMPARED = 2048, 1 << 27
_FEWEST_SHARED, _MOST_SHARES = 1 << 16, 8
_TERMS_A_COPY = 2  # for each element of the target, which pay for filling the copy and joining it
_JOINS = {"sum": Value.__add__, "prod": Value.__mul__, "max": f.maximum, "min": f.minimum}


def put_along(
    call: Call, target: Value, dim: int, index: Value, value: Value, *, accumulate: Accumulation
) -> None:
    if call.target.is_host and _is_worth_sharing(target, index, accumulate):
        index, value = _put_in_shares(call, target, index, value, accumulate)
    origin = target.narrow(dim, 0, 1)
    put_shifted(call, origin, shift_along(call, target, dim, index), value, [dim], accumulate)


def _is_worth_sharing(target: Value, index: Value, accumulate: Accumulation) -> bool:
    """One thread would take it all, and no order of the terms changes the result."""
    is_exact = accumulate in ("max", "min") or (accumulate and not target.is_float)
    if not is_exact or ITEMSIZE[target.dtype] < 4 or target.rank != 1 or index.rank != 1:
        return False
    return bool(index.shape[0] >= larger(_FEWEST_SHARED, _TERMS_A_COPY * 2 * target.shape[0]))


def _put_in_shares(
    call: Call, target: Value, index: Value, value: Value, accumulate: Accumulation
) -> tuple[Value, Value]:
    """Each thread has a copy of the target to itself. Returns the few terms that are left over."""
    (count,), (size,), kind = index.shape, target.shape, kind_of(accumulate)
    shares = 2 * smaller(larger(count // (4 * _TERMS_A_COPY * size), 1), _MOST_SHARES // 2)
    each, value = (count - 1) // shares, value.to(target.dtype).expand(index.shape)
    # With a gap, so that no two of them have a cache line in common.
    copies = call.temporary(target.dtype, (shares, size + LEAST_ROW))
    call.write(copies, copies.like(identity_of(kind, target.dtype)))
    copies = copies.narrow(1, 0, size)
    places, terms = (x.unflatten(0, (shares, each)) for x in (index, value))
    put_along(call, copies, 1, places, terms, accumulate=accumulate)
    call.write(target, _JOINS[kind](target, call.reduce(kind, copies, [0]).squeeze([0])))
    rest = shares * each, count - shares * each
    return index.narrow(0, *rest), value.narrow(0, *rest)


def put_shifted(
    call: Call,
    origin: Value,
    shift: Value,
    value: Value,
    serial: Sequence[int],
    accumulate: Accumulation,
) -> None:
    """Points collide only along the `serial` dimensions, which are neighbours."""
    is_addable = origin.dtype != "bool" and (call.target.is_gpu or origin.dtype not in HALVES)
    require(is_addable or not accumulate, NO_ACCUMULATION)
    shape = broadcast_shapes(origin.shape, shift.shape, value.shape)
    origin, value = origin.expand(shape), value.to(origin.dtype)
    if call.target.is_gpu and 0 not in shape:
        if not accumulate and _changing(value.expand(shape)).isdisjoint(serial):
            serial = []  # whichever write wins, it is the same
        elif _is_worth_sorting(call, origin, shift, serial, accumulate):
            shift, value = shift.expand(shape), value.expand(shape)
            value = _outcome(call, origin, shift, value, serial, accumulate).to(origin.dtype)
            serial, accumulate = [], False
        elif _is_worth_comparing(call, origin, shift, serial):
            return _put_by_runs(call, origin, shift.expand(shape), value, serial, accumulate)
    call.scatter(origin, shift, value, serial, accumulate=accumulate)


def _places_and_columns(origin: Value, serial: Sequence[int]) -> tuple[int, int]:
    places = math.prod(origin.shape[dim] for dim in serial)
    return places, math.prod(size for dim, size in enumerate(origin.shape) if dim not in serial)


def _is_worth_sorting(
    call: Call, origin: Value, shift: Value, serial: Sequence[int], accumulate: Accumulation
) -> bool:
    """It takes a buffer with a total for each point, and does not round a half after each term."""
    places, columns = _places_and_columns(origin, serial)
    if places * columns * ITEMSIZE[origin.promoted().dtype] > call.target.largest_buffer:
        return False
    if places > GPU_SERIAL_LIMIT and places > _THIN * columns:
        return True
    is_long = places > _LONG_LOOP and columns < _FEW_COLUMNS
    is_rounded = accumulate and origin.dtype in HALVES
    return is_long and not (is_rounded or _is_worth_comparing(call, origin, shift, serial))


def _is_worth_comparing(call: Call, origin: Value, shift: Value, serial: Sequence[int]) -> bool:
    places, columns = _places_and_columns(origin, serial)
    if places <= _SHORT_LOOP or 4 * columns >= GPU_BUSY_THREADS:
        return False
    stretch, keys = smaller(places, GPU_SERIAL_LIMIT), _keys(shift.expand(origin.shape), serial)
    fits = places * columns * ITEMSIZE[origin.dtype] <= call.target.largest_buffer
    return fits and stretch**2 * (math.prod(keys.shape) // places) <= _MOST_COMPARED


def _keys(shift: Value, serial: Sequence[int]) -> Value:
    """Once for all the columns that share them."""
    for shared in sorted(set(range(shift.rank)) - _changing(shift) - set(serial)):
        shift = shift.narrow(shared, 0, 1)
    return shift


def _flat(call: Call, x: Value, serial: Sequence[int]) -> Value:
    """A copy in which the `serial` dimensions are one."""
    dim, sizes = serial[0], [x.shape[d] for d in serial]
    stored = call.temporary(
        x.dtype, (*x.shape[:dim], math.prod(sizes), *x.shape[dim + len(sizes) :])
    )
    call.write(stored.unflatten(dim, sizes), x)
    return stored


def _put_by_runs(
    call: Call,
    origin: Value,
    shift: Value,
    value: Value,
    serial: Sequence[int],
    accumulate: Accumulation,
) -> None:
    """A stretch at a time. The first of each run of equal places writes them all, in order."""
    dim, value = serial[0], value.expand(origin.shape)
    all_keys = _flat(call, _keys(shift, serial), serial)
    is_plain = len(serial) == 1 and value.op == "load" and not value.args
    values = value if is_plain else _flat(call, value, serial)
    for inner in reversed(serial[1:]):
        origin = origin.narrow(inner, 0, 1).squeeze([inner])
    origin, start, count = origin.narrow(dim, 0, 1).unsqueeze(dim), 0, values.shape[dim]
    while start < count:
        length = smaller(count - start, GPU_SERIAL_LIMIT)
        keys, terms = (x.narrow(dim, start, length) for x in (all_keys, values))
        own, other = keys.unsqueeze(dim + 1), keys.unsqueeze(dim)
        first, second = (call.coordinate(x.shape, d) for x, d in ((own, dim), (other, dim + 1)))
        counted = other < own, other.eq(own) & (second < first), other.eq(own)
        lower, earlier, equal = call.reduce_together(
            "sum", [x.to(first.dtype) for x in counted], [dim + 1], length
        )
        order = call.temporary(first.dtype, other.shape)
        ranks = shift_along(call, order, dim + 1, lower + earlier)
        put_shifted(call, order.narrow(dim + 1, 0, 1), ranks, first, [], False)
        sources = take_along(call, order, dim + 1, lower + second)
        term = take_along(call, terms.unsqueeze(dim), dim + 1, sources)
        turns = where(earlier.eq(0), equal, 0)
        place = Value("bounded", own.dtype, own.shape, (own, turns))
        call.scatter(origin.expand(term.shape), place, term, [dim + 1], accumulate=accumulate)
        start += GPU_SERIAL_LIMIT


def _changing(x: Value) -> set[int]:
    """The dimensions along which it may change."""
    found: set[int] = set()

    def note(access: IndexMap) -> IndexMap:
        found.update(dim for dim, stride in enumerate(access.strides) if stride)
        return access

    x.viewed(x.shape, note)
    return found


def _outcome(
    call: Call,
    origin: Value,
    shift: Value,
    value: Value,
    serial: Sequence[int],
    accumulate: Accumulation,
) -> Value:
    """For each point, what its place holds after all the writes."""
    dim, sizes = serial[0], [origin.shape[d] for d in serial]
    count, keys = math.prod(sizes), _keys(shift, serial)
    flat = functools.partial(_flat, call, serial=serial)

    def backwards(x: Value) -> Value:
        return x.narrow(dim, count - 1, count, -1)

    if not accumulate:  # the last write wins
        *_, leaders = _runs(call, backwards(flat(keys)), dim)
        last = call.number(count - 1, leaders.dtype) - backwards(leaders)
        return take_along(call, flat(value), dim, last).unflatten(dim, sizes)
    order, starts, leaders = _runs(call, flat(keys), dim)
    leads = leaders.eq(call.coordinate(leaders.shape, dim)).unflatten(dim, sizes)
    joined = _JOINS[kind_of(accumulate)](moved(origin, shift).promoted(), value.promoted())
    totals = flat(where(leads, joined, value.promoted()))
    _join_runs(call, totals, dim, order, starts, accumulate)
    return take_along(call, totals, dim, leaders).unflatten(dim, sizes)


def _runs(call: Call, keys: Value, dim: int) -> tuple[Value, Value, Value]:
    """The order that sorts the keys; in that order, where the run of each starts; and for each
    key as it is given, the first that is equal to it."""
    ranked, order = first_in_order(call, keys, dim, keys.shape[dim], descending=False)
    rank = call.coordinate(keys.shape, dim)
    is_new = ranked.ne(take_along(call, keys, dim, take_along(call, order, dim, rank - 1)))
    heads = call.materialize(where(is_new, rank, 0))
    starts = gpu_scans.running(call, "max", heads, dim, lambda x: x)
    leaders = call.temporary(order.dtype, keys.shape)
    origin, firsts = leaders.narrow(dim, 0, 1), take_along(call, order, dim, starts)
    put_shifted(call, origin, shift_along(call, leaders, dim, order), firsts, [], False)
    return order, starts, leaders


def _join_runs(
    call: Call, totals: Value, dim: int, order: Value, starts: Value, accumulate: Accumulation
) -> None:
    """Leaves the total of each run in its first term. A thread takes a block, and gathers each run
    in the first term that the block has of it. The blocks' first terms are the next level's."""
    count, step, unit = totals.shape[dim], 1, identity_of(kind_of(accumulate), totals.dtype)
    totals, order, starts = (x.unsqueeze(dim) for x in (totals, order, starts))
    others = [d for d in range(totals.rank) if d not in (dim, dim + 1)]
    while step < count:
        shape = (count - 1) // (step * _BLOCK) + 1, _BLOCK
        first, own = (
            call.positions(shape, (step * _BLOCK, inner)).unsqueeze(*others) for inner in (0, step)
        )
        gathering = f.maximum(take_along(call, starts, dim + 1, own), first)
        is_moved = (gathering < own) & (own < call.number(count, own.dtype))
        source, target = (take_along(call, order, dim + 1, x) for x in (own, gathering))
        term = where(is_moved, take_along(call, totals, dim + 1, source), unit)
        put_along(call, totals, dim + 1, target, term, accumulate=accumulate)
        step *= _BLOCK
