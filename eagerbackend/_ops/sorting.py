"""`sort` and `topk` on a GPU, by merging. A pass is one kernel, in which each place of a merged run
finds its element by bisection. The sort is stable, and `topk` keeps only the start of each run."""

from typing import Any

from eagerbackend._core.dtypes import finite_range
from eagerbackend._core.sizes import smaller
from eagerbackend._ir.value import Value, apply, where
from eagerbackend._ops import formulas as f
from eagerbackend._ops.indexing import take_along
from eagerbackend._ops.rule import Call, gpu_rule, require

_PROBES_AT_A_TIME = 5  # so that several passes share a kernel


def _keys(x: Value, descending: bool) -> Value:
    """Integers in torch's order: NaN is the largest, and the two zeros are equal."""
    if x.is_float:
        bits = x.widened().bits()
        highest = finite_range(bits.dtype)[1]
        x = where(f.isnan(x), highest, where(bits < 0, -(bits & highest), bits))
    x = x.promoted()
    return -1 - x if descending else x


def _sources(call: Call, keys: Value, dim: int, run: int, merged: int, count: int) -> Value:
    """For each of `count` places in runs of `merged`: where its element is in the runs of `run`."""
    place = call.coordinate([count], 0).along(dim, keys.rank)
    width, kept, end = (call.number(n, place.dtype) for n in (run, merged, keys.shape[dim]))
    pair = apply("quotient", place, kept)
    rank, left = place - pair * kept, pair * width * 2
    right = f.minimum(left + width, end)
    lefts, rights = right - left, f.minimum(width, end - right)

    def left_is_first(taken: Value, others: Value) -> Value:
        a, b = (take_along(call, keys, dim, at) for at in (left + taken, right + others))
        return a <= b

    # How many of the earlier places are taken from the left run.
    low, high, probes = f.maximum(rank - rights, 0), f.minimum(rank, lefts), 0
    while probes % _PROBES_AT_A_TIME or 2**probes <= run:
        middle = low + apply("quotient", high - low, 2)
        more = (low < high) & left_is_first(middle, rank - middle - 1)
        low, high, probes = where(more, middle + 1, low), where(more, high, middle), probes + 1
    from_left = (rank - low >= rights) | ((low < lefts) & left_is_first(low, rank - low))
    return where(from_left, left + low, right + rank - low)


def first_in_order(
    call: Call, x: Value, dim: int, wanted: int, descending: bool
) -> tuple[Value, Value]:
    keys, run = call.materialize(_keys(x, descending)), 1
    order = call.materialize(call.coordinate(x.shape, dim))
    while run < keys.shape[dim]:
        merged, whole = smaller(2 * run, wanted), (keys.shape[dim] - 1) // (2 * run)
        count = whole * merged + smaller(keys.shape[dim] - whole * 2 * run, merged)
        sources = call.materialize(_sources(call, keys, dim, run, merged, count))
        keys, order = (call.materialize(take_along(call, y, dim, sources)) for y in (keys, order))
        run = merged
    return take_along(call, x, dim, order), order


@gpu_rule("sort.default sort.stable sort.values sort.values_stable")
def _sort(call: Call, x: Value, dim: int = -1, descending: bool = False, **_: Any) -> Any:
    require(x.rank, "its input is 0-d")
    return first_in_order(call, x, dim % x.rank, x.shape[dim], descending)


@gpu_rule("topk", exact_probe=True)
def _topk(call: Call, x: Value, k: int, dim: int, largest: bool, is_sorted: bool) -> Any:
    require(x.rank, "its input is 0-d")
    return first_in_order(call, x, dim % x.rank, k, largest)
